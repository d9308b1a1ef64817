"""From a graph to loaded regions, through the cache. Nothing here knows the shim."""
