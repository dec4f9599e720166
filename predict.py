"""The same as `oomkit predict`. Try `python predict.py --help`."""

import sys

from oomkit.cli import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
