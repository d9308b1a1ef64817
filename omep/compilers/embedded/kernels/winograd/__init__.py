"""Convolution by Winograd's method, and the checks that keep it safe."""
