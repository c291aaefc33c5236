"""What we ask of a Trainer. None of it is a collective operation, as `trainer.log_dir` is."""

import re
from typing import Any

from ..storage.files import Place
from ..storage.runs import GRAPHS, find_runs

Trainer = Any  # of `lightning.pytorch` or of `pytorch_lightning`

_UNSEEN = {
    "FSDPStrategy": "FSDP1 trains flattened copies of the parameters",
    "XLAFSDPStrategy": "FSDP on XLA trains flattened copies of the parameters",
    "DeepSpeedStrategy": "DeepSpeed keeps gradients and optimizer state in buffers of its own",
}


def why_unseen(trainer: Trainer) -> str:
    """Why gradients and optimizers can't be seen truly under this strategy, if so."""
    return next((_UNSEEN[kind.__name__] for kind in type(trainer.strategy).__mro__ if kind.__name__ in _UNSEEN), "")


def loss_scale(trainer: Trainer) -> float | None:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return float(scaler.get_scale()) if scaler is not None and scaler.is_enabled() else None


def ddp_will_fail_on_unused(trainer: Trainer) -> bool:
    """With accumulation or manual optimization it may not, and we learn it from its error."""
    ddp = trainer.strategy.model
    if not hasattr(ddp, "reducer") or ddp.find_unused_parameters or ddp.static_graph or ddp.parameters_to_ignore:
        return False
    return bool(trainer.lightning_module.automatic_optimization and trainer.accumulate_grad_batches == 1)


def _version(folder: Place) -> int:
    """The N of `version_N`, or else -1."""
    match = re.fullmatch("version_([0-9]+)", folder.name)
    return int(match[1]) if match else -1


def _versions_before(folder: Place) -> list[Place]:
    """Latest first."""
    earlier = [other for other in folder.parent.folders() if 0 <= _version(other) < _version(folder)]
    return sorted(earlier, key=_version, reverse=True)


def _log_folder(trainer: Trainer) -> Place | None:
    path = next((logger.log_dir for logger in trainer.loggers if isinstance(logger.log_dir, str)), None)
    folder = Place(path) if path else None
    if folder and trainer.global_rank and not folder.is_folder():  # this rank has counted past rank 0's version
        return next(iter(_versions_before(folder)), folder)
    return folder


def graphs_folder(trainer: Trainer, dirpath: str | None) -> Place:
    if dirpath:
        return Place(dirpath)
    checkpoints = getattr(trainer.checkpoint_callback, "dirpath", None)
    home = Place(str(checkpoints)) if checkpoints else _log_folder(trainer) or Place(trainer.default_root_dir)
    return home / GRAPHS


def previous_capture(folder: Place, step: int) -> Place | None:
    """That of the latest earlier version; or, where runs share a folder, of the last run in it."""
    version = next((above for above in (folder.parent, folder.parent.parent) if _version(above) >= 0), None)
    for home in _versions_before(version) if version else [folder]:
        if runs := [run for run in find_runs(home) if not run.rank]:
            return runs[-1].at(step)
    return None
