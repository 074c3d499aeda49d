"""Whether two implementations agree, and copying weights between them."""
