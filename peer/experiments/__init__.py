"""The papers' experiments, as configurations of the product."""
