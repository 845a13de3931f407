"""The PyTorch backend: runs an `nn.Module` as a function of a flat weight vector."""
