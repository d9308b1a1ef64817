"""The graph that every layer shares, and symbolic sizes."""
