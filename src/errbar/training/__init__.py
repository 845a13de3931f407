"""What the methods share to train a network: optimizer, schedules, priors and MAP estimation."""
