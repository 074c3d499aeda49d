"""The backend for Flax NNX modules."""
