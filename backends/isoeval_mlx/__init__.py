"""The MLX backend of isoeval."""
