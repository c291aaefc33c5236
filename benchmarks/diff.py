"""Times `diff` on graphs of 150,000 nodes, side by side with another checkout, such as the last release's.

python benchmarks/diff.py CHECKOUT
"""

import argparse
import logging
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from models import llama, lstm
from run import graph_of, header, row

OURS = Path(__file__).resolve().parents[1]
TURNS = 3
STEPS, LAYERS = 10_000, 1_950  # either makes 150,000 nodes

TIMER = """
import gc, sys, time
from lightning_graphviz import diff, load
old, new = map(load, sys.argv[1:])
gc.collect()
start = time.process_time()
result = diff(old, new)
print(time.process_time() - start, len(result.changes))
"""


def cpu_seconds(checkout, files, changes):
    """In a fresh process, which imports the package from the folder that it starts in."""
    seconds, found = subprocess.check_output([sys.executable, "-c", TIMER, *files], cwd=checkout).split()
    assert int(found) == changes, f"{checkout} finds {int(found)} changes, not {changes}"
    return float(seconds)


def diff_row(name, theirs, files, changes):
    """The ratio is taken within a turn, as the machine's speed changes between turns."""
    turns = [[cpu_seconds(checkout, files, changes) for checkout in (OURS, theirs)] for _ in range(TURNS)]
    ratios = [other / ours for ours, other in turns]
    times = (f"{statistics.median(times):.1f} s" for times in zip(*turns))
    row(name, *times, f"{statistics.median(ratios):.1f}×", f"{min(ratios):.1f} to {max(ratios):.1f}")


def saved(model, path):
    graph_of(model).save(path)
    return path


def loops(folder):
    return saved(lstm(STEPS), folder / "loop.json"), saved(lstm(STEPS + 10), folder / "longer.json")


def stacks(folder):
    model = llama(LAYERS)
    before = saved(model, folder / "stack.json")
    model.net.model.layers[LAYERS // 2].mlp.act_fn = torch.nn.ReLU()
    return before, saved(model, folder / "edited.json")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the root of the checkout to compare with")
    theirs = parser.parse_args().checkout
    if not (theirs / "lightning_graphviz").is_dir():
        parser.error(f"{theirs} has no lightning_graphviz folder")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        loop, longer = loops(Path(folder))
        stack, edited = stacks(Path(folder))
        header("`diff` of 150,000 nodes", "this checkout", "the other", "times as fast", "in single turns")
        diff_row(f"a loop of {STEPS:,} steps, and one of 10 more", theirs, (loop, longer), changes=1)
        diff_row("that loop, and itself", theirs, (loop, loop), changes=0)
        diff_row(
            f"a Llama of {LAYERS:,} layers, and one with an activation swapped", theirs, (stack, edited), changes=1
        )
        diff_row("that Llama, and itself", theirs, (stack, stack), changes=0)


if __name__ == "__main__":
    main()
