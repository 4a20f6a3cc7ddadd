"""`python -m agents.cli` is the `jaxenv` command."""

import sys

from agents.cli import main

sys.exit(main())
