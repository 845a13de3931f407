"""Table models: schema inference, encoding, row selection, fitting and prediction."""
