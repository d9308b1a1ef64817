"""Many threads, many processes, long lives and sudden ends."""

import json
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from tests import support
from tests.provider import models
from tests.provider.processes import finish, resident_megabytes, run_python, start_python
from tests.support import node

OPEN_AND_RUN = """
import sys, numpy, omep
def open_session():
    options = {"compiler": "embedded", "placement": "all", "on_error": "raise"}
    return omep.InferenceSession(sys.argv[1], providers=[("OnnxMlirProvider", options)])
def answer(session):
    assert session.report().regions
    feed = {"ids": numpy.arange(2000) % 20, "x": numpy.zeros((2000, 48), "f")}
    return session.run(None, feed)[0][:3].tolist()
"""


def assert_right_answer(rows):
    feed = models.feed()
    feed["x"][:] = 0
    (wanted,) = models.expected(feed)
    support.assert_same_outputs([wanted.dtype.type(rows)], [wanted])


@pytest.mark.parametrize("verify", [0, 50])
def test_sixteen_threads_share_one_session(verify):
    session = support.compiled_session(models.classifier(), verify=verify)
    feeds = [models.feed(1 + 37 * seed, seed) for seed in range(16)]
    wanted = [models.expected(feed) for feed in feeds]

    def work(thread):
        for step in range(64):
            index = (thread + step) % 16
            support.assert_same_outputs(session.run(None, feeds[index]), wanted[index])

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))
    assert session.report().regions


def test_threads_make_sessions_at_once_and_each_gets_its_own_report():
    def work(seed):
        models.check(support.compiled_session(models.classifier(seed)), seed=seed)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(24)))


def test_eight_processes_on_one_cold_cache_compile_once(tmp_path):
    code = (
        OPEN_AND_RUN
        + "s = open_session(); print([int(s.report().regions[0].cache_hit), answer(s)])"
    )
    path = models.save(tmp_path)
    processes = [start_python(code, path, OMEP_CACHE_DIR=tmp_path / "cache") for _ in range(8)]
    results = [json.loads(finish(process)[0]) for process in processes]
    assert sorted(hit for hit, _ in results) == [0] + [1] * 7
    for _, rows in results:
        assert_right_answer(rows)


@pytest.mark.linux
def test_a_forked_worker_uses_its_parents_session_and_makes_its_own(tmp_path):
    code = """
import multiprocessing
inherited = open_session()
answer(inherited)
def work(fresh):
    return answer(open_session() if fresh else inherited)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(work, [False, True]) + [answer(inherited)])
"""
    for rows in json.loads(run_python(OPEN_AND_RUN + code, models.save(tmp_path))[0]):
        assert_right_answer(rows)


def test_a_spawned_worker_takes_a_pickled_session(tmp_path):
    code = """
import multiprocessing
feed = {"ids": numpy.arange(3), "x": numpy.zeros((3, 48), "f")}
session = open_session()
with multiprocessing.get_context("spawn").Pool(1) as pool:
    assert pool.apply(session.report).regions[0].cache_hit
    print(pool.apply(session.run, (None, feed))[0].tolist())
"""
    assert_right_answer(json.loads(run_python(OPEN_AND_RUN + code, models.save(tmp_path))[0]))


def test_python_exits_cleanly_with_sessions_alive(tmp_path):
    code = """
import atexit, builtins, ctypes
builtins.kept = [open_session()]
cycle = open_session()
cycle.itself = cycle
leaked = open_session()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked))
atexit.register(lambda: print(answer(leaked)))
"""
    output, errors = run_python(OPEN_AND_RUN + code, models.save(tmp_path))
    assert_right_answer(json.loads(output))
    assert not errors


def test_a_terminated_run_raises_and_the_next_is_right():
    session = support.compiled_session(models.classifier())
    options = onnxruntime.RunOptions()
    options.terminate = True
    with pytest.raises(Fail, match="terminate"):
        session.run(None, models.feed(), options)
    options.terminate = False
    feed = models.feed()
    support.assert_same_outputs(session.run(None, feed, options), models.expected(feed))


def growth_in_megabytes(step, count):
    """In a new process: in this one, the heap that earlier tests left moves by megabytes."""
    code = f"""
        import gc
        from tests import support
        from tests.provider import models
        from tests.provider.processes import resident_megabytes

        def resident_after(count):
            for _ in range(count):
                {step}
            gc.collect()
            return resident_megabytes()

        model, feed = models.classifier().SerializeToString(), models.feed()
        session = support.compiled_session(model)
        start = resident_after({count // 10})
        print(resident_after({count}) - start)
    """
    return float(run_python(code)[0])


def test_memory_is_flat_over_100_000_runs():
    assert growth_in_megabytes("session.run(None, feed)", 100_000) < 1


@pytest.mark.linux  # Wine's heap rises and falls by several megabytes.
def test_memory_is_flat_over_500_sessions():
    assert growth_in_megabytes("support.compiled_session(model).run(None, feed)", 500) < 2


def test_the_weights_are_held_once(tmp_path):
    weights = {"w": support.random(4096, 4096)}  # 64 MB
    model = support.model([node("MatMul", "x w", "y")], {"x": ["n", 4096]}, "y", weights)
    (tmp_path / "big.onnx").write_bytes(model.SerializeToString())
    del model, weights
    support.compiled_session(tmp_path / "big.onnx")
    start = resident_megabytes()
    session = support.compiled_session(tmp_path / "big.onnx")
    session.run(None, {"x": support.random(1, 4096)})
    assert resident_megabytes() - start < 80
