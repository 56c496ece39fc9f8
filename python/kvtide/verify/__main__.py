"""`python -m kvtide.verify`, for a host that has the package but not its script."""

import sys

from kvtide.cli import main

sys.exit(main(["verify", *sys.argv[1:]]))
