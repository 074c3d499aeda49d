"""Caches of trees, and of what functions and modules compute. docs/caching.md says what they notice."""
