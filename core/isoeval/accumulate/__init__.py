"""Accumulators, and the metrics that are built on them."""
