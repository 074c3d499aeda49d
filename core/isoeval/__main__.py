"""``python -m isoeval``: the command line, in a form that any launcher can start."""

from isoeval.cli.app import main

if __name__ == "__main__":
    main()
