"""All that differs between operating systems.

The modules here are the interface, and ``posix/`` and ``windows/`` implement it. ``system.h`` is
the same for C. Each module imports on any system.
"""
