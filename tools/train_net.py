"""Equivalent to `glc train`: python tools/train_net.py --cfg FILE [KEY value ...]"""

import sys

from glc.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
