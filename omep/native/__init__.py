"""CPU features, the C toolchain, the cache and the loader."""
