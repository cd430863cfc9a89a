"""The GLC authors' entry point, equivalent to `glc run`: train, and then test."""

import sys

from glc.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
