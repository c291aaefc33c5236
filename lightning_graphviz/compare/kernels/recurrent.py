"""A recurrent module is one op in cuDNN, one for each layer in oneDNN, and a dozen for each time step without either.

Where the two sides differ in that, each call of such a module becomes one op on both.
"""

from enum import IntEnum
from functools import cached_property

from ...values.nodes import LEAF_KINDS, Node, Scalar
from ...values.ops import CAST, LAYOUT, MATMULS, RESHAPES, op_name
from .draft import Draft, NodeOutput, Wire, is_masking, wired, wires_of

_MODULES = {"LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"}
_ONEDNN = "MkldnnRnnLayerBackward0"
_KERNELS = {_ONEDNN, "CudnnRnnBackward0", "ThnnFusedLstmCellBackward0", "ThnnFusedGruCellBackward0"}
_CUDNN_RELU = 0  # a `mode`
_LINEAR = MATMULS | {"Add"}
# A call with any other op has a hook of the user's in it, and is left as it is.
_OWN_OPS = (
    {*map(op_name, _KERNELS), *LAYOUT, *MATMULS}
    | {"Add", "Sub", "Mul", "Sigmoid", "Tanh", "Relu", "Dropout"}
    | {"Stack", "Cat", "Unbind", "UnsafeSplit", "Slice", "Select", "IndexSelect"}
)


class Result(IntEnum):
    """What a module returns, in the order of the kernels' outputs. A cell's hidden state is its output."""

    OUTPUT = 0
    HIDDEN = 1
    CELL = 2


def fuse(left: Draft, right: Draft) -> None:
    differing = (left.names ^ right.names) & _KERNELS
    if not differing:
        return
    on_left, on_right = _find_calls(left), _find_calls(right)
    if not (on_left and on_right):
        return
    if differing == {_ONEDNN} and not all(any(call.kind == "LSTM" for call in side) for side in (on_left, on_right)):
        return  # oneDNN has only LSTMs, so the modules differ and not the kernels
    calls = on_left + on_right
    unknown = {name for call in calls for name, value in call.settings.items() if value is None}
    tell_hidden = all(None not in call.results.values() for call in calls)
    for call in calls:
        call.merge(unknown, tell_hidden)


def _find_calls(draft: Draft) -> list["_RecurrentCall"]:
    ops: dict[int, list[int]] = {number: [] for number, call in enumerate(draft.graph.calls) if call.kind in _MODULES}
    for index, node in enumerate(draft.nodes):
        if node.kind == "op" and node.call in ops and not _leaf_behind(draft, NodeOutput(index, 0)):
            ops[node.call].append(index)
    calls = [_RecurrentCall(draft, indices) for indices in ops.values() if indices]
    return [call for call in calls if call.is_plain()]


def _leaf_behind(draft: Draft, wire: NodeOutput) -> Node | None:
    """Autocast casts a weight once for all calls, so that cast belongs to none of them."""
    source = draft.before(wire, {CAST})
    return draft.nodes[source.node] if source and draft.nodes[source.node].kind in LEAF_KINDS else None


class _RecurrentCall:
    def __init__(self, draft: Draft, indices: list[int]) -> None:
        self._draft = draft
        self._nodes = {index: draft.nodes[index] for index in indices}
        self._last = indices[-1]
        self._ops = {op_name(node.name): node for node in self._nodes.values()}
        self._users = sorted({user for index in indices for user in draft.consumers[index]} - self._nodes.keys())
        self.kind = draft.graph.call_of(self._nodes[self._last]).kind

    def is_plain(self) -> bool:
        return self._ops.keys() <= _OWN_OPS and all(user > self._last for user in self._users)

    def merge(self, unknown: set[str], tell_hidden: bool) -> None:
        """What any call does not show is left out of all."""
        slots = {
            wire: int(result if result and (tell_hidden or result == Result.CELL) else Result.OUTPUT)
            for wire, result in self.results.items()
        }
        last, outputs = self._nodes[self._last], {slot: wire for wire, slot in slots.items()}
        node = Node(
            "op",
            self.kind,
            shapes=tuple(self._draft.shape(outputs[slot]) if slot in outputs else None for slot in Result),
            dtypes=tuple(self._draft.dtype(outputs.get(slot)) for slot in Result),
            attrs=tuple((name, value) for name, value in self.settings.items() if name not in unknown),
            call=last.call,
            source=last.source,
        )
        self._draft.merge(self._nodes.keys(), wired(node, self._arguments()), slots)

    def _arguments(self) -> list[Wire]:
        """Kernels take them in different orders. Here values come in the order they were made, then leaves by name."""
        draft = self._draft
        wires = (wire for node in self._nodes.values() for wire in wires_of(node))
        taken = {draft.after_merges(wire): wire for wire in wires if wire and wire.node not in self._nodes}

        def order(wire: NodeOutput) -> tuple[bool, str, NodeOutput]:
            leaf = _leaf_behind(draft, taken[wire])
            return leaf is not None, leaf.name if leaf else "", wire

        return [taken[wire] for wire in sorted(taken, key=order)]

    @cached_property
    def settings(self) -> dict[str, Scalar]:
        """None where the ops do not show it. Sizes and layers show in the parameters."""
        kernel = self._ops.get("Rnn") or self._ops.get("RnnLayer")
        attrs = dict(kernel.attrs) if kernel else {}
        settings: dict[str, Scalar] = {}
        if self.kind.startswith("RNN"):
            settings["nonlinearity"] = "relu" if "Relu" in self._ops or attrs.get("mode") == _CUDNN_RELU else "tanh"
        if not self.kind.endswith("Cell"):
            in_kernel = bool(attrs.get("dropout") and attrs.get("train") and attrs.get("num_layers") != 1)
            settings["dropout"] = "on" if in_kernel or any(map(self._is_dropout, self._nodes.values())) else "off"
            settings["batch_first"] = bool(attrs.get("batch_first")) if kernel else self._is_batch_first()
        return settings

    def _is_dropout(self, node: Node) -> bool:
        source = self._draft.before(wires_of(node)[0], RESHAPES) if is_masking(node) else None
        return bool(source and source.node in self._nodes) and self._draft.op(source) in ("Stack", "Cat", "RnnLayer")

    def _is_batch_first(self) -> bool | None:
        if "Transpose" in self._ops:
            return True
        return False if Result.OUTPUT in self.results.values() else None

    @cached_property
    def results(self) -> dict[NodeOutput, Result | None]:
        """What each value is that other ops take. None is either the output or the last hidden state."""
        taken = (wire for user in self._users for wire in wires_of(self._draft.nodes[user]))
        return {wire: self._result(wire) for wire in taken if wire and wire.node in self._nodes}

    def _result(self, wire: NodeOutput) -> Result | None:
        draft = self._draft
        made = draft.before(wire, LAYOUT | {"IndexSelect"}) or wire
        origin = draft.before(made, LAYOUT | {"Stack", "Cat", "Slice"}) or made
        if draft.op(origin) in ("Rnn", "RnnLayer"):
            return Result(origin.slot)
        if self.kind.startswith("LSTM") and (draft.op(origin) == "Add" or origin.slot):
            return Result.CELL
        return self._stacked_result(draft.nodes[made.node]) if draft.op(made) == "Stack" else Result.OUTPUT

    def _stacked_result(self, stack: Node) -> Result | None:
        """The output stacks the time steps, and the hidden state the layers. Each layer begins by unbinding steps."""
        draft = self._draft
        unbinds = (node for node in self._nodes.values() if op_name(node.name) == "Unbind")
        sources = ((node, draft.before(wires_of(node)[0], RESHAPES)) for node in unbinds)
        layers = [node for node, wire in sources if wire and wire.node in self._nodes and draft.op(wire) in _LINEAR]
        steps = len(layers[0].shapes) if layers else 0
        if not steps or steps == len(layers):
            return None
        return Result.OUTPUT if len(stack.inputs) == steps else Result.HIDDEN
