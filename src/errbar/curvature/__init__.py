"""Jacobians, generalized Gauss–Newton (GGN) matrices and the output covariance that they imply."""
