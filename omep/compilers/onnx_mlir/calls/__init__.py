"""Handing the heavy operators to omep's tuned kernels, as a compiler calls a BLAS."""
