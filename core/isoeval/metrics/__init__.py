"""Metrics: how they are named, and how they are computed."""
