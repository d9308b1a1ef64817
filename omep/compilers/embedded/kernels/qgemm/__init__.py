"""GEMMs of quantized weights."""
