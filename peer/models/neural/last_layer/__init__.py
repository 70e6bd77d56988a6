"""The exact last layer: a regression on the features of one shared body, fitted by totals."""
