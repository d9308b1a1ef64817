"""The step that writes new rows into a cache."""

from __future__ import annotations

from dataclasses import dataclass

from omep.compilers.embedded.ir.calls import Call
from omep.compilers.embedded.ir.steps import Step
from omep.compilers.embedded.ir.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Update(Step):
    """``target = base``, with the value's rows in place of some of its own.

    All three have the axes (sequence, head, row, element), and the target is a whole buffer. Where
    the caller binds one buffer as both base and target, only the new rows are written.
    """

    target: Tensor
    base: Tensor
    value: Tensor
    #: For each sequence, the int64 place of its first new row. Rows wrap around at the end.
    starts: Tensor
    #: Whether a copy has zeros after the new rows. The base then needs only the rows before them.
    truncates: bool = False
    #: If it truncates, for each sequence how many rows then leave at the front, old or new.
    evicted: Tensor | None = None

    def sources(self) -> tuple[Tensor, ...]:
        return (self.base, self.value, self.starts, *([self.evicted] if self.evicted else []))

    def targets(self) -> tuple[Tensor, ...]:
        return (self.target,)


@dataclass(frozen=True, eq=False, kw_only=True)
class InPlaceCall(Call):
    """A call whose result may be an input's own memory."""

    #: That input's position, once a pass has found that nothing reads it afterwards.
    overwrites: int | None = None
