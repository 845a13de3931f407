"""`python -m errbar` is the `errbar` command."""

import sys

from errbar.cli import main

if __name__ == "__main__":
    sys.exit(main())
