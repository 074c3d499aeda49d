"""Results as terminal text, HTML and JSON."""
