"""Accumulators, which collect the batches of an evaluation loop."""
