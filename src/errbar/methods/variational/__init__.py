"""Variational inference with a mean-field Gaussian posterior: `pvi` and `renyi`."""
