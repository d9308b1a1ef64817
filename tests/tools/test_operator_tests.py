import collections
import dataclasses

import pytest

from tools.operator_tests import judge, load_cases
from tools.sessions import guard_pages


@pytest.fixture(scope="module")
def cases():
    return load_cases()


def test_a_slice_of_onnx_s_operator_tests(cases):
    with guard_pages("end"):
        verdicts = {case.name: judge(case) for case in cases[::24]}
    assert not {name: words for name, (verdict, words) in verdicts.items() if verdict == "wrong"}
    counts = collections.Counter(verdict for verdict, _ in verdicts.values())
    assert counts["compiled"] > counts["declined"]


def test_the_body_of_an_operator_that_ort_inlines(cases):
    case = next(case for case in cases if case.name == "test_sequence_map_add_2_sequences")
    assert judge(case)[0] != "wrong"


def test_a_test_that_ort_fails_does_not_count(cases):
    case = next(case for case in cases if case.name == "test_abs")
    spoiled = [(inputs, [outputs[0] + 1]) for inputs, outputs in case.data_sets]
    assert judge(dataclasses.replace(case, data_sets=spoiled))[0] == "not passed by ORT"
