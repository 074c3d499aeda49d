"""Finding backends through entry points, and loading them when they are first used."""
