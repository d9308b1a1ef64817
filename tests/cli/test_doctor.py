import importlib.metadata

import pytest

from omep.cli import doctor


@pytest.fixture
def check_packages(omep, tmp_path, monkeypatch):
    """Runs that check alone, on a folder that holds the records of these packages."""
    monkeypatch.setattr(doctor, "_CHECKS", {"packages": doctor._CHECKS["packages"]})
    everywhere = importlib.metadata.distributions
    monkeypatch.setattr(
        importlib.metadata, "distributions", lambda: everywhere(path=[str(tmp_path)])
    )

    def check(names, files_exist=True):
        for name in names.split():
            folder = tmp_path / f"{name.replace('-', '_')}-1.30.0.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.30.0\n")
            package = "onnxruntime_genai" if "genai" in name else "onnxruntime"
            (folder / "RECORD").write_text(f"{package}/__init__.py,sha256=0,0\n")
            if files_exist:
                (tmp_path / package).mkdir(exist_ok=True)
                (tmp_path / package / "__init__.py").touch()
        outcome = omep("doctor", "--json")
        return outcome.status, outcome.json["checks"][0]["detail"]

    return check


def test_one_build_of_ort_is_healthy(check_packages):
    assert check_packages("onnxruntime-gpu onnxruntime-genai") == (0, "onnxruntime-gpu 1.30.0")


@pytest.mark.parametrize("other", ["onnxruntime-gpu", "onnxruntime-openvino"])
def test_two_builds_clash_and_the_cure_keeps_the_special_one(check_packages, other):
    status, detail = check_packages(f"onnxruntime {other} onnxruntime-genai")
    cure = f"pip uninstall -y onnxruntime {other} && pip install {other}==1.30.0"
    assert (status, detail.partition("Run: ")[2]) == (1, cure)


def test_uninstalling_only_one_of_two_builds_is_no_cure(check_packages):
    status, detail = check_packages("onnxruntime-gpu", files_exist=False)
    assert (status, "has lost its files" in detail) == (1, True)
