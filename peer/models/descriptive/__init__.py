"""Tables that describe rows, and the guarded sums that they are made of."""
