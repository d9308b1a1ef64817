"""Measuring and examining whole models: the work behind the commands."""
