"""The LiteRT backend of isoeval."""
