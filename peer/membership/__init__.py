"""Who belongs to a network."""
