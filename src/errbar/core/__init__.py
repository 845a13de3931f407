"""The types that both engines and every method share."""
