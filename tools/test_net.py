"""Equivalent to `glc test`: python tools/test_net.py --cfg FILE [KEY value ...]"""

import sys

from glc.cli import main

if __name__ == "__main__":
    main(["test", *sys.argv[1:]])
