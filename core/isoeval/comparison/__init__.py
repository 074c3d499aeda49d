"""Checking whether two implementations agree."""
