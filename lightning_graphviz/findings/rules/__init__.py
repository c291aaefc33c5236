"""All the rules, in the order of their findings. Each is the `RULE` of the file that is named after its code."""

from importlib import import_module

from ..rule import Rule

CODES = (
    "non-finite-loss",
    "no-gradient",
    "not-optimized",
    "unregistered-parameter",
    "stale-optimizer",
    "loss-spike",
    "zero-gradient",
    "gradient-underflow",
    "non-finite-gradient",
    "batch-mixing",
    "broadcast-loss",
    "double-activation",
    "missing-log",
    "eval-mode",
    "trained-target",
    "squashed-logits",
    "dead-term",
    "graph-leak",
    "stale-gradient",
    "no-update",
    "ranks-disagree",
    "forward-error",
)
RULES: tuple[Rule, ...] = tuple(import_module(f".{code.replace('-', '_')}", __name__).RULE for code in CODES)
