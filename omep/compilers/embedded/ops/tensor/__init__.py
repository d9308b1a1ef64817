"""Operators that move, cut or index elements."""
