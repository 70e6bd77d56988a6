"""BayGO: peer-to-peer Bayesian learning."""
