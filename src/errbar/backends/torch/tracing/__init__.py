"""Tracing a module on a few rows to infer how it uses its parameters."""
