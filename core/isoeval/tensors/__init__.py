"""Trees of tensors, their fingerprints, and batches as rows."""
