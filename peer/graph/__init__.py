"""Topologies and the weights on them."""
