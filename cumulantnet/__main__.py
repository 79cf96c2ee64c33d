"""`python -m cumulantnet`."""

import sys

from cumulantnet.cli import main

if __name__ == "__main__":
    sys.exit(main())
