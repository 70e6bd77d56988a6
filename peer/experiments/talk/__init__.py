"""The experiments of Stefan Vlaski's talk, Learning in Heterogeneous Networks."""
