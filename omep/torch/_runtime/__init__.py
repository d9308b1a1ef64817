"""Runs an exported graph: sessions that take torch tensors, and the calls between them."""
