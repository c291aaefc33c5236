"""`python -m lightning_graphviz`."""

from .cli import run

run()
