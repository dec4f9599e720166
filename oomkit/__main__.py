import sys

from oomkit.cli import main

sys.exit(main())
