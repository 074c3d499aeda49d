"""The PyTorch backend of isoeval."""
