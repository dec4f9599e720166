"""The `oomkit` command, on the stand-in device."""

import sys
from pathlib import Path

tests = Path(__file__).resolve().parent.parent
sys.path[:1] = [str(tests), str(tests.parent)]

import standin  # noqa: E402
from oomkit.cli import main  # noqa: E402

standin.install()
sys.exit(main())
