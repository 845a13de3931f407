"""Decisions from a table model's posterior: importance, effects and the next experiments."""
