"""Converting every kind of data to batches whose columns have known roles (inputs, labels, index, kept)."""
