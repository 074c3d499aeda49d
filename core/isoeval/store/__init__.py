"""Accumulators, writers and the reader of a run, over one block store and one file layer."""
