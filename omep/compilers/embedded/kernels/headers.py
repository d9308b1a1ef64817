"""Reads constants from the kernels' headers, so that Python and C share one definition."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from pathlib import Path

KERNELS = Path(__file__).parent


@functools.cache
def constants_of(header: str) -> Mapping[str, int]:
    """Each ``#define`` of a whole number, and each name of an ``enum`` that counts from 0."""
    text = (KERNELS / header).read_text("utf-8")
    found = {name: int(n) for name, n in re.findall(r"^#define (\w+) (\d+)$", text, re.MULTILINE)}
    for names in re.findall(r"^enum \{([\w\s,]+)\}", text, re.MULTILINE):
        found |= {name: number for number, name in enumerate(re.findall(r"\w+", names))}
    return found
