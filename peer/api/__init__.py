"""BayGO from Python. The package `peer` exports all of it."""
