"""Caches for trees, and for the results of functions and modules. docs/caching.md says which changes they detect."""
