"""The services that the shim gives a region, driven by a compiler double."""

import contextlib
import gc
import mmap
import signal
import threading
import time
import weakref

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import omep
from omep.errors import OmepError, OmepWarning
from omep.provider.provider import GUARD_VARIABLE
from tests import support
from tests.provider.doubles import MODEL, run, scripted_session, use_double
from tests.provider.processes import SEGFAULT, page_faults, resident_megabytes, run_python

TOUCH_MEGABYTES = """
  size_t bytes = (size_t)x[0] << 20;
  volatile char *scratch = rt->allocate(rt, bytes);
  if (!scratch) return OMEP_NO_MEMORY;
  for (size_t i = 0; i < bytes; i += 4096) scratch[i] = 1;
"""


def test_scratch_blocks_are_aligned_and_never_overlap(monkeypatch):
    shuffle = """
      unsigned char *blocks[48] = {0};
      size_t sizes[48];
      uint64_t seed = x[0];
      for (int step = 0; step < 3000; step++) {
        seed = seed * 6364136223846793005u + 1442695040888963407u;
        int k = (seed >> 33) % 48;
        if (blocks[k]) {
          for (size_t i = 0; i < sizes[k]; i += 61)
            if (blocks[k][i] != k) return rt->fail(rt, OMEP_FAIL, "overlap");
          rt->release(rt, blocks[k]);
          blocks[k] = 0;
          continue;
        }
        sizes[k] = (seed >> 20) % ((size_t)1 << (seed >> 45) % 21);
        if (!(blocks[k] = rt->allocate(rt, sizes[k]))) return OMEP_NO_MEMORY;
        if ((size_t)blocks[k] % 64) return rt->fail(rt, OMEP_FAIL, "misaligned");
        __builtin_memset(blocks[k], k, sizes[k]);
      }
    """
    session = scripted_session(monkeypatch, run=shuffle)
    for seed in range(5):
        assert run(session, seed) == [seed + 1.5]


def test_freed_scratch_is_used_again_at_once(monkeypatch):
    reuse = """
      void *first = rt->allocate(rt, 5000), *second = rt->allocate(rt, 100);
      rt->release(rt, first);
      y[0] = rt->allocate(rt, 4000) == first && second != first;
    """
    assert run(scripted_session(monkeypatch, run=reuse), 0) == [1]


@pytest.mark.parametrize("arena", [True, False])
@pytest.mark.linux
def test_only_the_first_run_faults_pages_in(monkeypatch, arena):
    use_double(monkeypatch, run=TOUCH_MEGABYTES)
    settings = support.session_options()
    settings.enable_cpu_mem_arena = arena
    session = omep.InferenceSession(MODEL.SerializeToString(), settings)
    assert session.report().regions
    run(session, 80)
    before = page_faults()
    for _ in range(150):
        run(session, 80)
    assert page_faults() - before < 40  # one run alone touches 40 huge pages


def test_scratch_goes_back_after_one_huge_run_and_with_the_session(monkeypatch):
    session = scripted_session(monkeypatch, run=TOUCH_MEGABYTES)
    start = resident_megabytes()
    run(session, 200)
    assert resident_megabytes() > start + 190
    for _ in range(130):
        run(session, 2)
    assert resident_megabytes() < start + 20
    run(session, 200)
    del session
    assert resident_megabytes() < start + 20


def test_kept_memory_costs_what_it_holds_and_goes_with_the_session(monkeypatch):
    keep = """
      for (int i = 0; i < 150; i++) {
        char *block = rt->keep(rt, 600000);
        if (!block || (size_t)block % 64) return OMEP_FAIL;
        __builtin_memset(block, 1, 600000);
      }
    """
    scripted_session(monkeypatch, prepare=keep)
    start = resident_megabytes()
    session = scripted_session(monkeypatch, prepare=keep)
    assert 80 < resident_megabytes() - start < 92
    del session
    assert resident_megabytes() - start < 5


@pytest.mark.linux
@pytest.mark.parametrize("size", [1 << 16, 1 << 22])
def test_the_memory_that_kernels_prefetch_past_their_weights_has_pages(monkeypatch, size):
    session = scripted_session(
        monkeypatch,
        helpers="static char *end;",
        prepare=f"end = (char *)rt->keep(rt, {size}) + {size};",
        run="__builtin_memcpy(y, &end, sizeof end);",
    )
    (y,) = session.run(None, {"x": np.zeros(2, np.float32)})
    first = -(-int(y.view(np.uint64)[0]) // mmap.PAGESIZE)
    count = min(2 * size, 1 << 19) // mmap.PAGESIZE
    pages = np.fromfile("/proc/self/pagemap", np.uint64, count, offset=8 * first)
    is_present = pages >> np.uint64(63)
    assert is_present.sum() == count


@pytest.mark.parametrize(
    "request_", ["rt->allocate(rt, (size_t)1 << 55)", "rt->allocate(rt, (size_t)-1)"]
)
def test_a_failed_allocation_is_one_error_and_the_session_lives(monkeypatch, request_):
    session = scripted_session(monkeypatch, run=f"if (x[0] && !{request_}) return OMEP_NO_MEMORY;")
    with pytest.raises(Fail, match="Failed to allocate"):
        run(session, 1)
    assert run(session, 0) == [1.5]


def test_weights_that_do_not_fit_leave_the_graph_on_ort(monkeypatch):
    use_double(monkeypatch, prepare="if (!rt->keep(rt, (size_t)1 << 55)) return OMEP_NO_MEMORY;")
    with pytest.raises(OmepError, match="Failed to allocate"):
        support.provider_session(MODEL)
    with pytest.warns(OmepWarning, match="Failed to allocate"):
        session = support.provider_session(MODEL, on_error="fallback")
    assert not session.report().regions
    assert run(session, 1) == [2.5]


def test_statuses_become_the_exceptions_of_ort(monkeypatch):
    session = scripted_session(monkeypatch, run='if (x[0]) return rt->fail(rt, x[0], "because");')
    with pytest.raises(InvalidArgument, match="because"):
        run(session, 1)
    with pytest.raises(Fail, match="because"):
        run(session, 2)
    assert run(session, 0) == [1.5]


@pytest.mark.parametrize("threads", [1, 3])
def test_every_task_runs_once_and_the_hint_is_the_pool_size(monkeypatch, threads):
    session = scripted_session(
        monkeypatch,
        helpers="static void add(void *y, size_t i) { ((float *)y)[i] += i; }",
        run="rt->parallel_for(rt, add, y, n); if (n) y[0] = rt->threads;",
        threads=threads,
    )
    for count in (0, 1, 2, 100):
        assert run(session, *[-1.5] * count) == [threads, *range(1, count)][:count]


def test_terminate_stops_a_region_in_the_middle(monkeypatch):
    for_ever = """
      while (x[0]) {
        void *scratch = rt->allocate(rt, 64);
        if (!scratch) return OMEP_NO_MEMORY;
        rt->release(rt, scratch);
        for (volatile int i = 0; i < 1000; i++) {}
        if (++y[0] > 1.6e7f) break;
      }
    """
    session = scripted_session(monkeypatch, run=for_ever)
    options = onnxruntime.RunOptions()
    timer = threading.Timer(0.05, lambda: setattr(options, "terminate", True))
    timer.start()
    started = time.thread_time()
    with pytest.raises(Fail, match="terminate flag"):
        run(session, 1, run_options=options)
    assert time.thread_time() - started < 2, "it ran to its end"
    assert run(session, 0) == [1.5]


def test_one_buffer_may_be_bound_as_input_and_output(monkeypatch):
    reverse = "for (int64_t i = 0; i < n; i++) y[i] = x[n - 1 - i];"
    session = scripted_session(monkeypatch, run=reverse)
    buffer = np.arange(6, dtype=np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, [6], buffer.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, [6], buffer.ctypes.data)
    session.run_with_iobinding(binding)
    assert buffer.tolist() == [5, 4, 3, 2, 1, 0]


def run_bound(session, x, y):
    binding = session.io_binding()
    for name, array in x.items():
        binding.bind_input(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)


class TestOutputInPlace:
    @pytest.mark.parametrize("guard", ["", "end"])
    @pytest.mark.parametrize(("start", "in_place"), [(0, 1), (1, 0), (4, 0)])
    def test_only_the_very_same_buffer_is_shared(self, monkeypatch, guard, start, in_place):
        monkeypatch.setenv(GUARD_VARIABLE, guard)
        use_double(monkeypatch, run="y[0] = y == x;", in_place=True)
        buffer = np.arange(8, dtype=np.float32)
        y = buffer[start : start + 4]
        run_bound(support.compiled_session(MODEL), {"x": buffer[:4]}, y)
        assert y.tolist() == [in_place, 2.5, 3.5, 4.5]

    def test_the_shim_makes_no_copy(self, monkeypatch):
        use_double(monkeypatch, run="*(const void **)y = y;", in_place=True)
        buffer = np.zeros(4, np.float32)
        run_bound(support.compiled_session(MODEL), {"x": buffer}, buffer)
        assert buffer.view(np.uint64)[0] == buffer.ctypes.data

    def test_a_buffer_that_is_another_input_too_is_not_shared(self, monkeypatch):
        use_double(monkeypatch, run="y[0] = y == x;", in_place=True)
        nodes = [support.node("Add", "x w", "t"), support.node("Add", "t z", "y")]
        model = support.model(nodes, {"x": ["n"], "z": ["n"]}, {"y": ["n"]}, {"w": np.float32(1)})
        session, (x, z) = support.compiled_session(model), np.ones((2, 4), np.float32)
        run_bound(session, {"x": x, "z": z}, x)
        assert x[0] == 1
        run_bound(session, {"x": x, "z": x}, x)
        assert x[0] == 0


@pytest.mark.parametrize("exact", ["0", "1"])
def test_regions_are_told_whether_ort_saturates_bytes(monkeypatch, exact):
    config = {"session.x64quantprecision": exact}
    a, b = np.full((8, 64), 255, np.uint8), np.full((64, 32), 127, np.int8)
    # With the setting, older releases abort unless the zero points are given.
    constants = {"b": b, "a_zero": np.uint8(0), "b_zero": np.int8(0)}
    nodes = [support.node("MatMulInteger", "a b a_zero b_zero", "y")]
    matmul = support.model(nodes, {"a": a}, "y", constants)
    settings = support.session_options(config=config)
    stock = onnxruntime.InferenceSession(matmul.SerializeToString(), settings, [support.CPU])
    saturates = stock.run(None, {"a": a})[0][0, 0] != 64 * 255 * 127
    session = scripted_session(
        monkeypatch,
        prepare="*kept = rt->saturates_bytes;",
        run="y[1] = rt->saturates_bytes;",
        config=config,
    )
    assert run(session, 0, 0) == [saturates, saturates]


class TestGuardPages:
    def test_scratch_is_poisoned_and_a_write_into_the_slack_is_caught(self, monkeypatch):
        monkeypatch.setenv(GUARD_VARIABLE, "end")
        script = "float *s = rt->allocate(rt, 8); y[0] = s[0]; s[(int)x[0]] = 0;"
        session = scripted_session(monkeypatch, run=script)
        assert np.isnan(run(session, 1))
        with pytest.raises(Fail, match="wrote outside"):
            run(session, 2)

    @pytest.mark.parametrize(
        ("side", "fault"),
        [("end", "y[0] = x[n];"), ("end", "y[n] = 0;"), ("start", "y[0] = x[-1];")],
    )
    def test_a_stray_access_ends_the_process(self, side, fault):
        code = """
            import sys, pytest
            from tests.provider.doubles import run, scripted_session
            run(scripted_session(pytest.MonkeyPatch(), run=sys.argv[1]), 1, 2, 3)
        """
        run_python(code, fault, status=SEGFAULT, **{GUARD_VARIABLE: side})


class TestHostCalls:
    def test_python_answers_with_any_layout(self, monkeypatch):
        session = scripted_session(monkeypatch, host_call=lambda inputs: [inputs[0][::-1]])
        assert run(session, 1, 2, 3) == [3, 2, 1]
        assert run(session) == []

    def test_ctrl_c_is_raised_again_after_the_run(self, monkeypatch, default_sigint):
        session = scripted_session(
            monkeypatch, host_call=lambda _: signal.raise_signal(signal.SIGINT)
        )
        with pytest.raises(KeyboardInterrupt):
            with contextlib.suppress(Fail):
                run(session, 1)
            time.sleep(1)

    @pytest.mark.parametrize(
        ("error", "raised"), [(IndexError, InvalidArgument), (ValueError, Fail)]
    )
    def test_an_exception_reaches_the_caller(self, monkeypatch, error, raised):
        def host_call(inputs):
            if inputs[0][0]:
                raise error("because")
            return inputs

        session = scripted_session(monkeypatch, host_call=host_call)
        with pytest.raises(raised, match="because"):
            run(session, 1)
        assert run(session, 0) == [0]

    @pytest.mark.parametrize("outputs", [[], [np.zeros(1, np.int8)]])
    def test_wrong_outputs_are_an_error(self, monkeypatch, outputs):
        with pytest.raises(Fail, match="region"):
            run(scripted_session(monkeypatch, host_call=lambda _: outputs), 1)

    def test_the_function_is_dropped_with_the_session(self, monkeypatch):
        def host_call(inputs):
            return inputs

        alive = weakref.ref(host_call)
        session = scripted_session(monkeypatch, host_call=host_call)
        monkeypatch.undo()
        del host_call
        gc.collect()
        assert run(session, 4) == [4]
        del session
        gc.collect()
        assert alive() is None
