"""`baygo` for neural models."""
