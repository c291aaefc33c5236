"""What the names of grad_fn nodes mean, across torch versions and devices."""

import re
from enum import Enum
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


class Role(Enum):
    STRUCTURE = "the fingerprint covers it"
    SETTING = "the code chose it"
    SIZE = "the code chose it, unless it worked it out from the size of the op's input"
    EXTENT = "it follows from the data, a loop's counter or a random draw"
    SPELLING = "it repeats what is told elsewhere, or belongs to one kernel"


_ROLES: dict[Role, dict[str, tuple[str, ...]]] = {
    Role.SETTING: {
        "Addcdiv": ("value",),
        "Addcmul": ("value",),
        "Div": ("other",),
        "Mul": ("other",),
        "ForeachMaximum": ("scalar", "scalars"),
        "ForeachMinimum": ("scalar", "scalars"),
        "ForeachPow": ("self",),
        "Polygamma": ("n",),
        "Pow": ("self",),
        "SpecialXlog1Py": ("self", "other"),
        "SpecialZeta": ("self",),
        "Xlogy": ("self", "other"),
    },
    Role.SIZE: {
        "ConstantPadNd": ("pad",),
        "ConvTbc": ("pad",),
        "DiagEmbed": ("offset",),
        "Diagonal": ("offset",),
        "DiagonalScatter": ("offset",),
        "FractionalMaxPool2D": ("output_size",),
        "FractionalMaxPool3D": ("output_size",),
        "Topk": ("k",),
        "Unfold": ("size",),
    },
    Role.EXTENT: {
        "AffineGridGenerator": ("size", "N", "C", "H", "W"),
        "Attention": ("max_q", "max_k"),
        "CtcLoss": ("input_lengths", "target_lengths"),
        "EfficientAttention": ("max_seqlen_batch_q", "max_seqlen_batch_k"),
        "FlashAttention": ("max_q", "max_k"),
        "GroupNorm": ("N", "C", "HxW"),
        "NarrowCopy": ("start", "length"),
        "Repeat": ("repeats",),  # often once for each sample
        "Rnn": ("batch_sizes",),
        "RnnLayer": ("batch_sizes",),
        "Roll": ("shifts",),  # often a loop's counter, or drawn
        "Rot90": ("k",),  # augmentations draw it
        "Select": ("index",),
        "SelectScatter": ("index",),
        "Slice": ("start", "end"),
        "SliceScatter": ("start", "end"),
        "Split": ("split_size",),
        "SplitWithSizes": ("split_sizes",),
    },
    Role.SPELLING: {
        "AsStrided": ("size", "stride", "storage_offset"),
        "AsStridedScatter": ("size", "storage_offset"),
        "Rnn": ("weight_stride0",),
    },
}
_ROLE_OF = {(op, name): role for role, ops in _ROLES.items() for op, names in ops.items() for name in names}

# What users call the attributes that torch names for their position.
_WORDS = {("Mul", "other"): "factor", ("Div", "other"): "divisor", ("Pow", "self"): "base"}


def role_of(op: str, name: str) -> Role:
    """One that is not in the table, as an upsampling's `output_size`, is taken to follow from the data."""
    return _ROLE_OF.get((op, name), Role.EXTENT) if is_extent(op, name) else Role.STRUCTURE


def word_for(op: str, name: str) -> str:
    return _WORDS.get((op, name), name)
