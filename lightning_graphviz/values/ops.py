"""What the names of grad_fn nodes mean, across torch versions and devices."""

import re
from functools import lru_cache

# Ops that change how values lie in memory, not the values. Which of them torch uses depends on
# the batch size: a `reshape` is a view at one size and a copy at another.
RESHAPES = frozenset({"View", "UnsafeView", "Reshape", "ReshapeAlias", "Clone", "Expand", "Alias"})
CAST = "ToCopy"
# With these, the ops that only get a tensor into position for the next.
LAYOUT = RESHAPES | {CAST, "T", "Transpose", "Permute", "Squeeze", "Unsqueeze", "AsStrided"}
MATMULS = frozenset({"Addmm", "Mm", "Bmm"})
DISTANCE_LOSSES = frozenset({"MseLoss", "SmoothL1Loss", "HuberLoss", "L1Loss"})
CLASS_LOSSES = frozenset({"NllLoss", "NllLoss2D"})
MEAN_REDUCTION = ("reduction", 1)  # among the attributes of a loss
ACTIVATIONS = frozenset(
    {"Relu", "LeakyRelu", "Gelu", "Silu", "Mish", "Elu", "Celu", "Tanh", "Sigmoid", "LogSigmoid", "Softplus"}
    | {"Hardtanh", "Hardswish", "Hardsigmoid", "RreluWithNoise", "Softmax", "LogSoftmax"}
)

# Attributes that follow from the data's size or from a loop's counter rather than from the code.
EXTENTS = frozenset(
    {"N", "C", "H", "W", "HxW", "start", "end", "index", "size", "length", "offset", "storage_offset"}
    | {"split_size", "split_sizes", "batch_sizes", "input_lengths", "target_lengths", "repeats", "pad"}
    | {"output_size", "shifts", "other", "self", "scalar", "scalars", "value", "k", "n", "max_q", "max_k"}
    | {"max_seqlen_batch_q", "max_seqlen_batch_k", "weight_stride0"}
)

_NAME = re.compile(
    r"(?:.*::)?(?:(?:Cudnn|Mkldnn|Miopen|Mps|Native|Thnn|Th|Slow)(?=[A-Z]))?(.+?)(?:Backwards?\d*)?", re.DOTALL
)
_SPELLINGS = {
    "Conv2D": "Convolution",
    "Conv3D": "Convolution",
    "ConvNd": "Convolution",
    "ConvDepthwise2D": "Convolution",
    "ConvolutionTranspose": "Convolution",
    "ConvTranspose2D": "Convolution",
    "MaxPool2DWithIndices": "MaxPool2D",
    "MaxPool3DWithIndices": "MaxPool3D",
    "GridSampler": "GridSampler2D",
}


@lru_cache(maxsize=4096)
def op_name(grad_fn: str) -> str:
    """`MkldnnConvolutionBackward0` is a `Convolution`."""
    match = _NAME.fullmatch(grad_fn)
    name = match[1] if match else grad_fn
    if name.startswith("ScaledDotProduct"):
        return "Attention"
    return _SPELLINGS.get(name, name)


def is_extent(op: str, attr: str) -> bool:
    return attr in EXTENTS or (op == "AsStrided" and attr == "stride")
