"""Updates of a cache, in place where that is allowed."""
