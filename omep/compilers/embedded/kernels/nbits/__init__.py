"""GEMMs of 4-bit and 8-bit weights that have a scale for each block along K."""
