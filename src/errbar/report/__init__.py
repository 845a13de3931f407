"""Presentation of a comparison: plots, the ranking table, the verdict and the HTML report."""
