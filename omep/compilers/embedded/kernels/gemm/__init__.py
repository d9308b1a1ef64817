"""GEMMs of floats, and the driver that all GEMMs share."""
