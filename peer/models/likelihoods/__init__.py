"""The families of generalised linear models: one module each, and a lookup by name."""
