import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def fresh_torch(monkeypatch):
    for variable in ("TORCHONNXMLIR_CACHE_DIR", "OMEP_COMPILER_PATH", "OMEP_COMPILER_IMAGE"):
        monkeypatch.delenv(variable, raising=False)
    threads = torch.get_num_threads()
    # Two threads that share a core with other tests would spend their time spinning.
    torch.set_num_threads(1)
    torch._dynamo.reset()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
