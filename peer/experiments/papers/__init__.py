"""One module an experiment, with a one-line docstring and `reproduce(bench) -> Findings`.

Its name is the module's, with hyphens. Modules that start with an underscore are shared parts.
"""
