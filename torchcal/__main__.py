"""`python -m torchcal`."""

import sys

from torchcal._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
