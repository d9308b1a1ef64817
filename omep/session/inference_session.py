"""ONNX Runtime's session, with the provider by default, a report and pickling."""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence
from typing import Any

import onnxruntime

from omep.options import PROVIDER_NAME, parse_options
from omep.report import Report
from omep.session import pickling
from omep.session.opening import do_without
from omep.session.patch import patch_onnxruntime
from omep.session.reports import creation_of, report_of
from omep.session.selection import CPU, pair_up, without_ours

Providers = Sequence[str | tuple[str, dict[Any, Any]]] | None
ProviderOptions = Sequence[dict[Any, Any]] | None

patch_onnxruntime()


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """``onnxruntime.InferenceSession``, whose ``providers`` default to this one, then the CPU's."""

    __module__ = "omep.session"
    _omep_by_default = True

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        self._omep_model: Any = (
            pickling.ModelFile.at(path_or_bytes)
            if isinstance(path_or_bytes, str | os.PathLike)
            else path_or_bytes
        )
        self._omep_keywords = kwargs
        self._omep_providers = providers, provider_options
        listed = self._usable(providers, provider_options)
        super().__init__(path_or_bytes, sess_options, *listed, **kwargs)

    def set_providers(
        self, providers: Providers = None, provider_options: ProviderOptions = None
    ) -> None:
        super().set_providers(*self._usable(providers, provider_options))
        self._omep_providers = providers, provider_options

    def report(self) -> Report:
        """Each compiled region, and the reason for every node that is left on ONNX Runtime."""
        return report_of(self)

    def _usable(self, providers: Providers, options: ProviderOptions) -> tuple[Any, Any]:
        """The same arguments, unless ONNX Runtime's class has changed too much to be patched."""
        error, pairs = patch_onnxruntime(), pair_up(providers, options)
        if error is None or pairs is None or (pairs and PROVIDER_NAME not in dict(pairs)):
            return providers, options
        model = getattr(self._omep_model, "path", self._omep_model)
        do_without(error, model, parse_options(dict(pairs).get(PROVIDER_NAME)))
        return without_ours(pairs) or [CPU], None

    def __getstate__(self) -> dict[str, Any]:
        creation = creation_of(self)
        if creation and any(creation.replaced.values()):
            raise pickle.PicklingError("weights from SessionOptions.add_initializer cannot travel")
        config = creation.config if creation else {}
        return {
            "version": 1,
            "model": pickling.save_model(self._omep_model),
            "settings": pickling.save_settings(self.get_session_options(), config),
            "providers": self._omep_providers,
            "keywords": self._omep_keywords,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        model = pickling.restore_model(state["model"])
        settings = pickling.restore_settings(state["settings"])
        InferenceSession.__init__(self, model, settings, *state["providers"], **state["keywords"])
