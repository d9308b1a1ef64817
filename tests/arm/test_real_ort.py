"""omep inside ONNX Runtime's own build for Arm, under qemu-user."""

import os
import subprocess
from pathlib import Path

import pytest

PYTHON = os.environ.get("OMEP_ARM_PYTHON")


@pytest.mark.skipif(not PYTHON, reason="OMEP_ARM_PYTHON names no aarch64 Python under qemu-user")
@pytest.mark.parametrize(
    ("core", "cpu"), [("neoverse-n1", "neon-dotprod"), ("max,sme=off", "neon-bf16")]
)
def test_integer_models_are_taken_and_give_orts_answers(core, cpu):
    """Without SME, ORT picks the kernels that it would on a Neoverse."""
    environment = os.environ | {"QEMU_CPU": core}
    command = [PYTHON, "-m", "tests.arm.beside_ort", cpu]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)
