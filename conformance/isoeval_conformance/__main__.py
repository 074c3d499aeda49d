"""The entry point for ``python -m isoeval_conformance``."""

from isoeval_conformance.cli import main

if __name__ == "__main__":
    main()
