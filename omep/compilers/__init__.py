"""The compiler interface and the two compilers behind it."""
