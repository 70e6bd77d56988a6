"""The experiments of the BayGO paper (AlShammari, Weeraddana and Bennis, 2024)."""
