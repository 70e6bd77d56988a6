"""The simulator: a virtual clock and links that fail on a schedule."""
