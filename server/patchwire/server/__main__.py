"""`python -m patchwire.server` is `patchwire serve`."""

import sys

from patchwire.cli import main

sys.argv.insert(1, "serve")
main()
