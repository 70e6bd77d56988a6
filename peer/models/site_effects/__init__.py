"""An intercept for each site, on top of a pooled regression: see docs/sites.md."""
