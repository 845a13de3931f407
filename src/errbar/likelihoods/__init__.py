"""Likelihoods, one per file. `registry` maps their names to their classes."""
