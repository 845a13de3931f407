"""Implementations of `Network` and `Objective`."""
