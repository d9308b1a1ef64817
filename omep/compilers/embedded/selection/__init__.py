"""The kernel table: which kernel runs a ``MatMul``, a ``Conv`` or an ``Attention``, and how."""
