"""The NumPy backend of isoeval."""
