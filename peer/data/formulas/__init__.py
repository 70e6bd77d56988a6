"""Model formulas and row filters: parsed, and worked out at each site on its own columns."""
