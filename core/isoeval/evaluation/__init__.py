"""Data sources, and the loop that runs a model over them."""
