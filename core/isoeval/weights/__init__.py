"""Copying weights between models, and the maps between their names."""
