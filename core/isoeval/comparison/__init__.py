"""Whether two implementations agree."""
