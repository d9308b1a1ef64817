"""Arithmetic, activations, reductions and scans."""
