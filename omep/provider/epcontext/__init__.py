"""Compiled models: EPContext nodes, and the native code inside them."""
