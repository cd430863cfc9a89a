"""Runs the `glc` command as `python -m glc`."""

from glc.cli import main

if __name__ == "__main__":
    main()
