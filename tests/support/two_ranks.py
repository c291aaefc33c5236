"""Runs a function on two real processes, which talk by gloo over loopback. They are forks, to spare the imports."""

import multiprocessing
import os
import pickle
import socket
import sys
import traceback
import warnings
from dataclasses import dataclass

from lightning_graphviz import GraphWarning


@dataclass
class Outcome:
    value: object
    error: str  # the traceback, if the function raised
    warned: list[str]  # our warnings, all given before that


def meeting_point():
    """The variables by which ranks find each other."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    interface = "lo" if sys.platform == "linux" else "lo0"
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": interface}


def _be_rank(rank, work, variables, pipe):
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    value, error = None, ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            value = work(rank)
        except Exception:
            error = traceback.format_exc()
            print(error, file=sys.stderr)  # in case the other rank now waits for ever
    warned = [str(warning.message) for warning in caught if warning.category is GraphWarning]
    pipe.send_bytes(pickle.dumps(Outcome(value, error, warned)))
    pipe.poll(None)  # to leave before the other rank is done would break its connection


def on_two_ranks(work, *, fails=False):
    """The outcome of `work(rank)` on each rank. As under torchrun, the process group is left to `work`."""
    fork, variables = multiprocessing.get_context("fork"), meeting_point()
    pipes, ranks = [], []
    try:
        for rank in (0, 1):
            ours, theirs = fork.Pipe()
            process = fork.Process(target=_be_rank, args=(rank, work, variables, theirs))
            process.start()
            theirs.close()
            pipes.append(ours)
            ranks.append(process)
        assert all(pipe.poll(120) for pipe in pipes), "a rank hangs"
        outcomes = [pickle.loads(pipe.recv_bytes()) for pipe in pipes]
    finally:
        for process in ranks:
            process.kill()
            process.join()
    assert [bool(outcome.error) for outcome in outcomes] == [fails, fails], [outcome.error for outcome in outcomes]
    return outcomes
