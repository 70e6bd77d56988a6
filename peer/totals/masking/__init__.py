"""Secure aggregation with no server: totals in stages with addends under pairwise masks."""
