"""The tuned kernels in C, and beside each family the dataclasses of its calls."""
