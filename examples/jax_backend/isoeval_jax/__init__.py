"""A JAX backend for isoeval."""
