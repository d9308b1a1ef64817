"""A row of the kernel table."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Generic, TypeVar

from omep.compilers.embedded.builder import Builder
from omep.compilers.embedded.ir.steps import Step
from omep.graph.model import DType

Runs = TypeVar("Runs", bound=Step)


@dataclass(frozen=True)
class Kernel(Generic[Runs]):
    name: str
    #: The kind of step that it runs, and the types that it takes as ``Step.operand_types``.
    step: type[Runs]
    a: Collection[DType]
    b: Collection[DType]
    #: Packs the operands and emits the calls, which name their source files. It may emit further
    #: steps for the table. Raising ``UnsupportedError`` is for ``gain``, which runs first.
    emit: Callable[[Builder, Runs], None]
    #: The microseconds that it saves over ORT at typical sizes; negative if it is slower.
    gain: Callable[[Builder, Runs], float]
    applies: Callable[[Builder, Runs], bool] = lambda b, step: True

    def fits(self, b: Builder, step: Step) -> bool:
        first, second = step.operand_types()
        is_typed = first in self.a and second in self.b
        return isinstance(step, self.step) and is_typed and self.applies(b, step)
