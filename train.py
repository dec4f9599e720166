"""The same as `oomkit train`. Try `python train.py --help`."""

import sys

from oomkit.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
