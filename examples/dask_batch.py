"""Batch inference on Dask. The session is pickled once for each worker, and the workers of one
machine share one compile through the cache.

    pip install 'dask[distributed]'
    python examples/dask_batch.py model.onnx inputs.npz outputs.npz
"""

import argparse

import numpy as np
import onnxruntime
from dask.distributed import Client

import omep


def infer(session, batch):
    return session.run(None, batch)


def infer_in_batches(client, session, inputs, batch_size):
    """Splits every input along its first axis, and joins the outputs along theirs."""
    rows = len(next(iter(inputs.values())))
    batches = [
        {name: array[start : start + batch_size] for name, array in inputs.items()}
        for start in range(0, rows, batch_size)
    ]
    # Sent ahead, the session is made once on each worker, and not once for each task.
    remote = client.scatter(session, broadcast=True, hash=False)
    futures = [client.submit(infer, remote, batch, pure=False) for batch in batches]
    columns = zip(*client.gather(futures), strict=True)
    names = [output.name for output in session.get_outputs()]
    return {name: np.concatenate(parts) for name, parts in zip(names, columns, strict=True)}


def main():
    parser = argparse.ArgumentParser(description="Batch inference on Dask.")
    parser.add_argument("model")
    parser.add_argument("inputs", help="an .npz file of arrays, by the names of the inputs")
    parser.add_argument("outputs", help="the .npz file to write")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--scheduler", help="its address (default: two local workers)")
    args = parser.parse_args()

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1  # Dask runs one task on each core.
    session = omep.InferenceSession(args.model, settings)
    local = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with Client(args.scheduler) if args.scheduler else Client(**local) as client:
        outputs = infer_in_batches(client, session, dict(np.load(args.inputs)), args.batch_size)
    np.savez(args.outputs, **outputs)
    print(session.report().summary())


if __name__ == "__main__":
    main()
