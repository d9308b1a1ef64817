"""Builds kernels with test doubles of the instructions that the host may lack."""

import contextlib
from pathlib import Path

import pytest

from omep.compilers.embedded.target import Target
from omep.hashing import file_digest

HERE = Path(__file__).parent


@contextlib.contextmanager
def extra_flags(*flags):
    usual = Target.flags.fget
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Target, "flags", property(lambda target: (*usual(target), *flags)))
        yield patch


@contextlib.contextmanager
def bf16_double(amx=False):
    """``precision=bf16`` then works on any host; with ``amx``, on a double of the matrix unit."""
    dots, unit = HERE / "bf16_double.h", HERE / "amx_double.h"
    # The cache does not look into these headers.
    flags = [f"-include{dots}", f"-DDOUBLES={file_digest(dots)}{file_digest(unit)}"]
    flags += ["-UOMEP_AMX", "-DOMEP_AMX=1", f'-DOMEP_AMX_INSTRUCTIONS="{unit}"'] * amx
    with extra_flags(*flags) as patch:
        patch.setattr(Target, "multiplies_in_bf16", property(lambda t: t.precision == "bf16"))
        yield


@contextlib.contextmanager
def saturating_avx2():
    """Kernels are built for plain AVX2, and told that ORT saturates."""
    header = HERE / "saturation_double.h"
    with extra_flags(f"-include{header}", f"-DDOUBLES={file_digest(header)}") as patch:
        patch.setenv("OMEP_CPU", "avx2")
        yield
