"""General utilities with no knowledge of models or tables."""
