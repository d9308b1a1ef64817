"""The child process. Its arguments are the cache's folder and the files of the requests."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path

from omep.errors import OmepError
from omep.native.platform.children import lower_priority
from omep.planning.deferral import unpack_request
from omep.planning.planner import plan_graph
from omep.provider.library import shim_bytes
from omep.provider.probation import require_working_system


def fill_cache(cache_dir: Path | None, requests: list[Path]) -> str | None:
    """The compiler's words, if it failed and left the session nothing to change over to."""
    require_working_system(cache_dir)
    shim_bytes(cache_dir)
    unpacked = (unpack_request(path.read_bytes()) for path in requests)
    plans = [plan_graph(graph, asked, load=False, depth=depth) for graph, asked, depth in unpacked]
    if any(plan.regions for plan in plans):
        return None
    return next((plan.failure for plan in plans if plan.failure), None)


if __name__ == "__main__":
    lower_priority()
    warnings.simplefilter("ignore")  # The session gives its own, once.
    try:
        sys.exit(fill_cache(Path(sys.argv[1]) if sys.argv[1] else None, [*map(Path, sys.argv[2:])]))
    except OmepError as error:
        sys.exit(str(error))
