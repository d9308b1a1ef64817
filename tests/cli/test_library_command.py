"""The command itself. tests/provider/standalone runs what it writes."""

import pytest


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["-o", "no/libomep.so"], "no folder"),
        (["-o", "."], "is a folder"),
        (["-o", "libomep.so", "--target", "windows"], "windows-x86_64"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(omep, tmp_path, words, cause):
    outcome = omep("library", *words)
    assert (outcome.status, len(outcome.err.splitlines())) == (2, 1)
    assert cause in outcome.err
    assert not any(tmp_path.iterdir())
