"""The kinds of symbols, by where a run gets their values."""

#: An input's rank, and one of its sizes.
RANK, DIM = "rank", "dim"
#: An integer that a ``Read`` step loads.
READ = "read"
