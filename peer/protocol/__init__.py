"""The node, as a state machine with no I/O, clock or randomness."""
