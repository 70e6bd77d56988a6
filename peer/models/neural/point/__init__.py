"""Torch modules at one set of weights, for diffusion and Dif-MAML. They give no uncertainty."""
