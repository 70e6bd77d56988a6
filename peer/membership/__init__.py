"""Who is in a network, and who is linked to whom."""
