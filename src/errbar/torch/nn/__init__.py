"""Bayesian layers for a user-written training loop."""
