"""Regions and placement: pure functions from a graph to the nodes that are compiled."""
