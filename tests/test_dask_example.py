"""The example, on a cluster of local processes on loopback."""

import numpy as np
import pytest

import omep
from examples import dask_batch
from tests import support
from tests.provider import models
from tests.provider.processes import environment

distributed = pytest.importorskip("distributed")


def test_workers_give_ort_s_answers_from_one_shared_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    session = support.compiled_session(models.save(tmp_path), cache_dir=tmp_path / "cache")
    assert not session.report().regions[0].cache_hit
    inputs = models.feed(rows=23)
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.Client(host="127.0.0.1", local_directory=tmp_path, **settings) as client:
        outputs = dask_batch.infer_in_batches(client, session, inputs, batch_size=4)
        remote = client.scatter(session, broadcast=True, hash=False)
        reports = [
            client.submit(
                omep.InferenceSession.report, remote, workers=[worker], pure=False
            ).result()
            for worker in client.nthreads()
        ]
    support.assert_same_outputs([np.asarray(outputs["y"])], models.expected(inputs))
    assert [(r.compiled_nodes, r.regions[0].cache_hit) for r in reports] == [(4, True)] * 2
