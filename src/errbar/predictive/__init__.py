"""Predictive distributions: the only view of a model that scores, plots and calibration have."""
