"""Evaluation of candidates on shared splits: scores, covariate shift, OOD detection and attacks."""
