"""Speed and memory beside other engines. Run ``python -m benchmarks --help`` in the checkout."""

import os

# Timing needs no network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
