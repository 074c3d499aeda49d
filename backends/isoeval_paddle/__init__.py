"""The Paddle backend of isoeval."""
