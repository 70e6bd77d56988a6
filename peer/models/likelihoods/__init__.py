"""The families of generalised linear models: one module each."""
