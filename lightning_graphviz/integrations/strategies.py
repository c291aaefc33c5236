"""What the ways of training on several devices mean for us. Nothing here is a collective operation."""

import os

import torch.distributed
from torch import nn

_FSDP1 = "FSDP1 trains flattened copies of the parameters"
_DEEPSPEED = "DeepSpeed keeps gradients and optimizer state in buffers of its own"
_HIDING = {
    "FSDPStrategy": _FSDP1,
    "FullyShardedDataParallel": _FSDP1,
    "XLAFSDPStrategy": "FSDP on XLA trains flattened copies of the parameters",
    "DeepSpeedStrategy": _DEEPSPEED,
    "DeepSpeedEngine": _DEEPSPEED,
    "DeepSpeedOptimizerWrapper": _DEEPSPEED,
}


def why_hidden(*parts: object) -> str:
    """Why gradients and optimizers can't be seen truly under these strategies or wrappers, if so."""
    names = (base.__name__ for kind in dict.fromkeys(map(type, parts)) for base in kind.__mro__)
    return next((_HIDING[name] for name in names if name in _HIDING), "")


def ddp_needs_all(model: object) -> bool:
    """Is it a DDP that fails on a parameter that gets no gradient?"""
    if not isinstance(model, nn.parallel.DistributedDataParallel):
        return False
    return not (model.find_unused_parameters or model.static_graph or model.parameters_to_ignore)


def ddp_needs_all_within(model: nn.Module) -> bool:
    """Do such DDPs, at any depth, hold all that the model trains?"""
    wrapped = {id(parameter) for ddp in filter(ddp_needs_all, model.modules()) for parameter in ddp.parameters()}
    return bool(wrapped) and all(id(p) in wrapped for p in model.parameters() if p.requires_grad)


def global_rank() -> int:
    """Before the process group is made, the launcher's variable tells."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0
