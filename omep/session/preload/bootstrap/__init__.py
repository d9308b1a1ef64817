"""Goes on the workers' PYTHONPATH where omep.pth is not installed, as after ``--target``."""
