"""Run the command line as `python -m jspikeslab`."""

import sys

from .integrations.cli import main

if __name__ == "__main__":
    sys.exit(main())
