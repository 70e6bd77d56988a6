"""Models that are one point, found by gradient descent. They give no uncertainty."""
