"""Models of transformers, by their Hub names and folders."""
