"""Local updates and prediction."""
