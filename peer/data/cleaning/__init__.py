"""From cells to typed columns: kinds, levels and missing values."""
