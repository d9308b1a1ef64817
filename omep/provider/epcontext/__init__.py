"""Compiled models: EPContext nodes, and the native code inside them."""

#: A private session setting, which asks for ``Creation.contexts``: the names of the CPUs to
#: compile for, with commas between them. One for another platform is written "OS-ARCH:NAME".
CPUS_KEY = "omep.cpus"
