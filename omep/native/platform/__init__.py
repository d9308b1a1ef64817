"""All of the Python that differs between operating systems. Only Linux is here so far.

Each module must import on any system, so that omep can say that a system is unsupported.
"""
