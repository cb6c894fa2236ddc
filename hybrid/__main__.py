"""`python -m hybrid`, the same as the `hybrid` command."""

import sys

from hybrid.cli import main

sys.exit(main())
