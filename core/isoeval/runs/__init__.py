"""The run folder: its manifest, writers and reader. docs/run-format.md specifies it."""
