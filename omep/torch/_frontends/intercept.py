"""Shows how a module is called."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn


class intercept_forward:
    """Prints the arguments of each call of ``module.forward``, then runs the original.

    It starts at once, and lasts until ``remove()`` or the end of a ``with`` block.
    """

    def __init__(self, module: nn.Module) -> None:
        original = module.forward
        self._module = module
        self._replaced = vars(module).get("forward")

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            shown = [*map(show, args), *(f"{name}={show(arg)}" for name, arg in kwargs.items())]
            print(f"{type(module).__name__}.forward({', '.join(shown)})")
            return original(*args, **kwargs)

        module.forward = forward

    def remove(self) -> None:
        vars(self._module).pop("forward", None)
        if self._replaced:
            self._module.forward = self._replaced

    def __enter__(self) -> intercept_forward:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def show(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if type(value) in (list, tuple):
        items = ", ".join(map(show, value))
        return f"[{items}]" if type(value) is list else f"({items})"
    if type(value) is dict:
        return "{" + ", ".join(f"{key!r}: {show(item)}" for key, item in value.items()) + "}"
    return repr(value)
