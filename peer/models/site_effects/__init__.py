"""An intercept for each site, on top of a pooled regression: see docs/regression.md."""
