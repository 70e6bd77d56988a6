"""The network file and its validation."""
