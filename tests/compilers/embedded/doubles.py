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


def _including(name):
    # The cache does not look into the header.
    return f"-include{HERE / name}", f"-DDOUBLE_{file_digest(HERE / name)}"


@contextlib.contextmanager
def bf16_double(amx=False):
    """``precision=bf16`` then works on any host; with ``amx``, on a double of the matrix unit."""
    unit = HERE / "amx_double.h"
    on_amx = ["-UOMEP_AMX", "-DOMEP_AMX=1", f"-DDOUBLE_{file_digest(unit)}"]
    on_amx.append(f'-DOMEP_AMX_INSTRUCTIONS="{unit}"')
    with extra_flags(*_including("bf16_double.h"), *on_amx * amx) as patch:
        patch.setattr(Target, "multiplies_in_bf16", property(lambda t: t.precision == "bf16"))
        yield


@contextlib.contextmanager
def saturating_avx2():
    """Kernels are built for plain AVX2, and told that ORT saturates."""
    with extra_flags(*_including("saturation_double.h")) as patch:
        patch.setenv("OMEP_CPU", "avx2")
        yield


@contextlib.contextmanager
def vnni_double():
    """The kernels that are selected for VNNI, in their form for it."""
    with extra_flags(*_including("vnni_double.h")) as patch:
        patch.setattr(Target, "has_byte_dots", property(lambda target: target.lanes > 4))
        yield
