"""Every kind of data, as batches whose columns have known roles."""
