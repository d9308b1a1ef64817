"""The ``omep`` command. Each subcommand is a module that ``main`` lists."""
