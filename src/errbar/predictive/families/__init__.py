"""The distributions that `RegressionPredictive` evaluates for each chunk of rows."""
