"""Mean-field Gaussian posteriors over torch modules. No other package imports torch."""
