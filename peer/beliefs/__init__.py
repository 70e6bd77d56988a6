"""Families of distributions: divergence, pooling, packing and validation."""
