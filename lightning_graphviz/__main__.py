"""`python -m lightning_graphviz`."""

import sys

from .cli import main

sys.exit(main())
