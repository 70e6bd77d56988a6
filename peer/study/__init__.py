"""One analysis on a network: its settings, its plan, its participants and its results."""
