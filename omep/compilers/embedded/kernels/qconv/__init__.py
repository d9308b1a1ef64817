"""Convolutions of bytes that are no GEMM."""
