"""Devices run the same code with different kernels. This brings two graphs to common terms.

A GPU's single ops are written here as a CPU runs them. Attention and recurrent modules become one op instead.
"""

from msgspec.structs import replace

from ...values.graph import Graph
from ...values.nodes import Attrs, Node, Scalar
from . import attention, recurrent
from .draft import Draft, NodeOutput, Wire, is_masking, wired, wires_of


def with_common_kernels(old: Graph, new: Graph) -> tuple[Graph, Graph]:
    """A graph that needs no rewriting comes back as the same object. One that does loses its regions and gradients."""
    left, right = Draft(old), Draft(new)
    if left.names == right.names:
        return old, new
    for draft, other in ((left, right), (right, left)):
        _rename_attributes(draft, other)
        _unfuse_dropout(draft, other)
        _unstride_pooling(draft, other)
    if old.exact and new.exact:  # the rest needs the order of arguments, which a DOT file lacks
        _unfuse_rms_norm(left, right)
        _unfuse_rms_norm(right, left)
        attention.fuse(left, right)
        recurrent.fuse(left, right)
    return left.finish(), right.finish()


_ATTRIBUTE_NAMES = {"epsilon": "eps"}
# A vendor's kernel does not save the settings that it has only one value for.
_IMPLIED: dict[str, dict[str, Scalar]] = {
    "CudnnBatchNormBackward0": {},
    "MiopenBatchNormBackward0": {},
    "CudnnGridSamplerBackward0": {"align_corners": True, "interpolation_mode": 0, "padding_mode": 0},
    "CudnnAffineGridGeneratorBackward0": {"align_corners": True},
    "CudnnCtcLossBackward0": {"blank": 0},
    "CudnnCtcLossBackward1": {"blank": 0},
}
_DROPOUT = {"NativeDropoutBackward0"}
_RMS_NORM = {"FusedRmsNormBackward0"}


def _rename_attributes(draft: Draft, other: Draft) -> None:
    for index, node in draft.named(_IMPLIED.keys() - other.names):
        attrs = {_ATTRIBUTE_NAMES.get(name, name): value for name, value in node.attrs} | _IMPLIED[node.name]
        draft.put(index, replace(node, attrs=tuple(sorted(attrs.items()))))


def _unfuse_dropout(draft: Draft, other: Draft) -> None:
    if not _DROPOUT & (draft.names - other.names):
        return
    if other.graph.exact and not any(is_masking(node) for _, node in other.named({"MulBackward0"})):
        return  # nothing there can be a dropout, so these are better told by their own name
    for index, node in draft.named(_DROPOUT):
        product = replace(node, name="MulBackward0", attrs=(), shapes=node.shapes[:1], dtypes=node.dtypes[:1])
        draft.put(index, wired(product, [*wires_of(node), None]))


def _unstride_pooling(draft: Draft, other: Draft) -> None:
    """Global pooling ends in one more op if its input is channels last. That changes no value."""
    for index, node in draft.named({"AsStridedBackward0", "AsStridedBackward1"} - other.names):
        (source,) = wires_of(node)
        if source and draft.op(source) == "Mean" and draft.shape(source) == node.shape:
            draft.put(index, replace(node, name="AliasBackward0", attrs=()))


def _unfuse_rms_norm(draft: Draft, other: Draft) -> None:
    if not _RMS_NORM & (draft.names - other.names):
        return
    parameters = {name for parameter in draft.graph.model.parameters for name in (parameter.name, *parameter.aliases)}
    for index, node in draft.named(_RMS_NORM):
        if "RsqrtBackward0" in other.names or node.inputs[0] is None:
            own_weight = f"{draft.graph.call_of(node).path}.weight".lstrip(".")
            _write_rms_norm(draft, index, has_weight=own_weight in parameters)


def _write_rms_norm(draft: Draft, index: int, has_weight: bool) -> None:
    """`x * rsqrt(mean(x**2) + eps) * weight`, in 32 bits or more. A frozen weight is not among the op's inputs."""
    fused = draft.nodes[index]
    whole = replace(fused, attrs=(), saved=(), shapes=fused.shapes[:1], dtypes=fused.dtypes[:1])
    is_half = whole.dtypes in (("float16",), ("bfloat16",))
    wide = replace(whole, dtypes=("float32",)) if is_half else whole

    def add(name: str, *wires: Wire, attrs: Attrs = (), like: Node = wide) -> NodeOutput:
        return draft.insert(wired(replace(like, name=name, attrs=attrs), wires), before=index)

    x, weight = wires_of(fused)
    if x:
        x = add("ToCopyBackward0", x) if is_half else x
        dims = _normalized_dims(fused)
        narrow = replace(wide, shapes=((*(fused.shape or ())[: -len(dims)], *[1] * len(dims)),))
        squares = add("PowBackward0", x, attrs=(("exponent", 2),))
        mean = add("MeanBackward1", squares, attrs=(("dim", dims), ("keepdim", True)), like=narrow)
        x = add("MulBackward0", x, add("RsqrtBackward0", add("AddBackward1", mean, like=narrow), like=narrow))
    if weight or has_weight:
        x = add("MulBackward0", x, weight)
    draft.put(
        index, wired(replace(whole, name="ToCopyBackward0" if is_half else "AliasBackward0", saved=fused.saved), [x])
    )


def _normalized_dims(fused: Node) -> tuple[int, ...]:
    sizes, rank = dict(fused.attrs).get("normalized_shape"), len(fused.shape or ())
    return tuple(rank - 1 - back for back in range(len(sizes) if isinstance(sizes, tuple) else 1))
