"""All that is needed to load and call a compiled region, whoever compiled it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Manifest:
    """The library takes the region's inputs and outputs in the region's own order."""

    #: The compiler that really built the library.
    compiler: str
    #: The file that exports ``region_abi.h``, by its name in the region's folder.
    library: str
    #: The constants that ``omep_region_prepare`` takes, as positions in ``Graph.constants``.
    #: Positions, not names, so that regions which differ only in names share a library.
    weights: tuple[int, ...] = ()
    #: Other files of the folder that must stay beside the library.
    companions: tuple[str, ...] = ()
    #: Facts that only the same compiler reads, or that the report shows.
    details: Mapping[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Manifest:
        return cls(
            data["compiler"],
            data["library"],
            tuple(data["weights"]),
            tuple(data["companions"]),
            data["details"],
        )
