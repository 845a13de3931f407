"""Markov chain Monte Carlo: full-batch `hmc` and stochastic-gradient `langevin`."""
