import pytest

from omep.errors import OptionError
from omep.native.cpu import NAMED_CPUS, host_cpu, named_cpu


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("avx2", ["AVX2", " Avx-2 ", "x86-64-v3", "x86_64_v3"]),
        ("avx512", ["AVX-512", "AVX512", "x86-64-v4"]),
        ("avx512-vnni", ["AVX-512 VNNI", "avx512_vnni", "avx512vnni"]),
        ("avx2-vnni", ["AVX-VNNI", "avx2+vnni"]),
        ("neon", ["NEON", "arm64", "AArch64"]),
    ],
)
def test_a_cpu_has_its_usual_spellings(name, spellings):
    assert {named_cpu(spelling) for spelling in spellings} == {NAMED_CPUS[name]}


def test_native_is_the_host(monkeypatch):
    host = host_cpu()
    monkeypatch.setenv("OMEP_CPU", "Native")
    assert named_cpu("NATIVE") == host


def test_a_wrong_name_gets_a_suggestion():
    with pytest.raises(OptionError, match="Did you mean 'avx512'"):
        named_cpu("AVX513")
