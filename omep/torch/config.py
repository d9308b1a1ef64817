"""Process-wide switches of the torch bridge. Assign to them: ``config.enable_explain = True``."""

from __future__ import annotations

import os

#: Where exported graphs and compiled code are kept. It outranks ``TORCHONNXMLIR_CACHE_DIR``.
cache_dir: str | os.PathLike[str] | None = None

#: Whether calls are counted and timed for ``omep.torch.explain()``.
enable_explain: bool = False
