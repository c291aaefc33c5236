"""What a part says of itself: on its box, and in its tooltip or side panel."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from ..values import paths
from ..values.base import numel
from ..values.graph import Parameter
from ..values.nodes import Node
from ..values.opaque import opaque
from ..values.ops import LAYOUT, MATMULS, op_name
from ..values.text import bytes_text, clip, listing, params_text, plural, shape_text
from . import wording
from .gradients import NOT_UPDATED
from .marks import ROUNDING
from .outline import Item
from .parts import Part
from .prepare import NO_GRAD
from .wording import ConstantLabels

Number = TypeVar("Number", int, float)

_MOST_NAMES = 12  # on one box
_MOST_OWN_GRADIENTS = 8  # of a box's parameters; more are only pooled
_MOST_BESIDE_SIZES = 24  # characters; a longer remark gets a line of its own


class Title(NamedTuple):
    name: str  # module paths, or empty
    kind: str  # a class or an op, with the count of turns


class Detail(NamedTuple):
    """A line of a tooltip or of the page's side panel."""

    name: str
    value: str
    items: Sequence[str] = ()  # the whole list, if `value` is a cut one


def _listed(name: str, words: Iterable[str], most: int = 4) -> Detail:
    unique = list(dict.fromkeys(words))
    return Detail(name, listing(unique, most), unique if len(unique) > most else ())


def joined(*words: str) -> str:
    return " · ".join(filter(None, words))


class Labels:
    def __init__(self, part: Part) -> None:
        self._part, self._outline = part, part.tree.outline
        self._graph = self._outline.graph
        self._nodes = [self._graph.nodes[index] for index in part.nodes]
        self._ops = [node for node in self._nodes if node.kind == "op"]
        self.constants, self.marks = ConstantLabels(part), part.marks.found

    def _op(self, item: Item) -> str:
        if item.kind == "sum":
            return "sum of terms"
        node = self._graph.nodes[item.nodes[-1]]
        if item.kind == "tensor":
            unnamed = {"base": "base of a view", "output": "loss" if node.shape == () else "output"}
            return node.name or unnamed.get(node.kind, node.kind)
        if (name := op_name(node.name)) in MATMULS:
            return "Linear" if name == "Addmm" or len(item.uses) < len(node.inputs) else "Matmul"
        return name

    def _kind(self, item: Item) -> str:
        return self._graph.calls[item.call].kind if item.kind == "module" else self._outline.kinds.get(item.path, "")

    def _names(self, items: Iterable[Item]) -> str:
        """Module paths, each from the module that called it."""
        calls = self._graph.calls
        names = []
        for item in items:
            if item.path:
                caller = calls[item.call].parent if item.kind == "module" else item.call
                names.append(paths.relative(item.path, calls[caller].path))
        return paths.summary(names, _MOST_NAMES)

    @cached_property
    def title(self) -> Title:
        part = self._part
        if part is part.tree.root:
            return Title("", self._graph.calls[0].kind or "model")
        if part.term:
            return Title("", part.term.name)
        modules = [item for item in part.body if item.path]
        times = f" ×{part.times}" if part.period else ""
        if part.turn is not None and part.whole is not None:
            times = f", turn {part.turn + 1} of {part.whole.times}"
        if self.region and not modules:
            return Title("", f"{self.region} code{times}")
        if len(part.body) == 1 and not modules:
            return Title("", self.constants.title(self._op(part.body[0])) + times)
        if not part.period and len(part.body) != 1:
            return Title("", self._span_title(modules))
        name = self._names(part.all_items)
        if len(modules) != 1:
            return Title(name, ("Loop" if self._carries_state() else "Branch") + times)
        kind = self.constants.title(self._kind(modules[0]))
        return Title(name, kind + times) if kind else Title("", name + times)

    def _carries_state(self) -> bool:
        """Does a repeat's last turn take anything from the turn before?"""
        part = self._part.whole or self._part
        before = {node for item in part.items[-2 * part.period : -part.period] for node in item.nodes}
        return any(use in before for item in part.body for use in item.uses)

    def _span_title(self, modules: list[Item]) -> str:
        count = len(self._part.body)
        if terms := sum(item.kind == "term" for item in self._part.body):
            return plural(terms, "term") + ("" if terms == count else " and more")
        if not modules and self._ops:
            return plural(count, "op")
        if not modules:
            return plural(count, "input" if self._nodes[-1].kind == "input" else "output")
        names = self._names(modules)
        return names if len(modules) > 1 else f"{names} and {plural(count - 1, 'op')}"

    @cached_property
    def contents(self) -> str:
        """For a box of several things, the chief ones."""
        body = self._part.body
        if self._part.kind == "sum":
            return wording.formula(self._graph.terms)
        if self._part.term:
            ops = body[0].children
            return joined(plural(len(ops), "op") if len(ops) > 1 else "", self._chief(ops))
        if terms := [item.term.name for item in body if item.term]:
            return listing(terms)
        if self.region and not body[0].path:
            return self._chief(body[0].children)
        if len(body) == 1:
            scope = self._graph.calls[body[0].call].path
            leaves = [self._graph.nodes[leaf] for leaf in self._taken(body) if body[0].kind != "module"]
            return listing((paths.relative(n.name, scope) or f"{n.kind} {shape_text(n.shape)}" for n in leaves), 2)
        return self._chief(body)

    def _chief(self, items: Sequence[Item]) -> str:
        names = Counter(self._kind(item) if item.path else self._op(item) for item in items)
        chief = [name for name in names if name and name not in LAYOUT] or list(names)
        chief.sort(key=lambda name: name not in ("Attention", "Linear", "Matmul", "Convolution"))
        return ", ".join(chief[:3] + ["…"] * (len(names) > len(chief[:3])))

    @property
    def figures(self) -> list[str]:
        """The lines under a box's title and contents."""
        if term := self._part.term:
            sizes = joined(wording.weight_text(term), wording.value_text(term))
            own = listing((node.name for node in self._nodes if node.kind == "parameter" and node.name), 2)
            return [f"with {own}" if own else "", sizes, *wording.effect_lines(term)]
        if self._part.is_terms:
            return [self.untrained]
        sizes = joined(clip(self.shape, 40), self.size)
        uses = f"uses {paths.summary((p.name for p in self.borrowed), 2)}" if self.borrowed else ""
        if len(self.untrained) > _MOST_BESIDE_SIZES:
            return [sizes, self.constants.note, uses, self.untrained]
        return [joined(sizes, self.untrained), self.constants.note, uses, self.trains_only]

    @property
    def shape(self) -> str:
        node = self._last_node
        if node is None or node.shape is None:
            return ""
        if len(node.shapes) > 1 and len(set(node.shapes)) == 1:
            return f"{len(node.shapes)} of {shape_text(node.shape)}"
        return (shape_text(node.shape) if node.shape else "scalar") + (", …" if any(node.shapes[1:]) else "")

    def _taken(self, items: Sequence[Item]) -> list[int]:
        """The leaves that the items' ops take."""
        return list(dict.fromkeys(leaf for item in items for leaf in self._outline.leaves_taken_by(item)))

    def _parameter_of(self, leaf: Node) -> Parameter:
        return self._outline.parameters.get(leaf.name) or Parameter(leaf.name, leaf.shape)

    def _parameters(self, items: Sequence[Item]) -> list[Parameter]:
        """Those that modules hold, frozen or not, and those that ops take and no other module holds."""
        found: dict[object, Parameter] = {}
        for path in dict.fromkeys(item.path for item in items):
            found.update((parameter.name, parameter) for parameter in self._outline.owned.get(path, ()))
        for item in items:
            for at in self._outline.leaves_taken_by(item):
                leaf = self._graph.nodes[at]
                if leaf.kind != "parameter" or leaf.name in found:
                    continue
                if not leaf.name or any(paths.within(name, item.path) for name in (leaf.name, *leaf.aliases)):
                    found[leaf.name or at] = self._parameter_of(leaf)
        return list(found.values())

    @cached_property
    def borrowed(self) -> list[Parameter]:
        """Those that its modules use, and others hold."""
        own = {parameter.name for parameter in self.parameters}
        leaves = (self._graph.nodes[leaf] for leaf in self._taken(self._part.all_items))
        return [self._parameter_of(leaf) for leaf in leaves if leaf.kind == "parameter" and leaf.name not in own]

    @cached_property
    def parameters(self) -> list[Parameter]:
        return self._parameters(self._part.all_items)

    @cached_property
    def size(self) -> str:
        """The parameter count: of one copy inside a repeat, and of all turns for the repeat itself."""
        part = self._part
        own = self.parameters if len(part.copies) == 1 else self._parameters(part.items)
        if not (count := _count(own)):
            return ""
        if count != _count(self.parameters):
            return f"{params_text(count)} each"
        is_sum = part.period and count != _count(self._parameters(part.body))
        return params_text(count) + (" in all" if is_sum else "")

    @property
    def region(self) -> str:
        """`compiled` or `checkpointed`, if the part is just such a region."""
        return self._graph.calls[self._part.body[0].call].region if self._part.is_module else ""

    @property
    def region_note(self) -> str:
        """Unless the title says it."""
        first = self._part.body[0]
        if first.term:  # its ops were taken out of their frame
            calls = (self._graph.call_of(node) for node in self._ops)
            return next((call.region for call in calls if call.region), "")
        return self.region if first.path else ""

    @cached_property
    def hiding(self) -> str:
        for node in self._ops:
            if kind := opaque(node):
                return kind.label(whole_box=len(self._ops) <= len(self._part.turns))
        return ""

    @cached_property
    def untrained(self) -> str:
        """Why this loss trains none of its parameters, if so."""
        if self._part.term:
            return wording.idle_text(self._part.term)
        if self.parameters and not self._part.is_terms and not any(p.trainable for p in self.parameters):
            return "frozen"
        if self._under_no_grad:
            return "run under no_grad"
        if not self.parameters or self._part.is_terms:
            return ""
        if self.discarded:
            return NOT_UPDATED
        if not self._nodes:
            return "not reached"
        if self.hiding or self._taken(self._part.items):
            return ""
        return "no gradient through this call" if self._reached else "not trained by this loss"

    @cached_property
    def trains_only(self) -> str:
        """What this loss trains of its parameters, if that is some and not all."""
        if self.untrained or self.hiding or self._part.is_terms:
            return ""
        names = [parameter.name for parameter in self.parameters]
        trained = self._outline.gradients.trained
        chosen, others = [name for name in names if name in trained], [name for name in names if name not in trained]
        if not chosen or not others:
            return ""
        scope = paths.common(map(paths.parent, names))
        return f"trains only {paths.summary((paths.relative(path, scope) for path in paths.cover(chosen, others)), 2)}"

    @cached_property
    def _under_no_grad(self) -> bool:
        """Did its module calls run with gradients off, so that it uses no parameter in any other way?"""
        modes = {dict(node.attrs).get(NO_GRAD) for node in self._nodes if node.kind == "input" and node.attrs}
        return modes == {True} and not self.hiding and not self._taken(self._part.items)

    @cached_property
    def _reached(self) -> set[str]:
        """Those of its parameters that this loss reaches, here or in another call."""
        return {parameter.name for parameter in self.parameters} & self._outline.gradients.reached

    @cached_property
    def discarded(self) -> bool:
        """Is all the gradient that this loss gives its parameters cleared, and never used?"""
        if not self._nodes or self._part.is_terms or self._under_no_grad:
            return False
        return bool(self._reached) and self._reached <= self._outline.gradients.discarded

    @cached_property
    def gradient(self) -> float | None:
        """The root mean square over the gradients that this loss gives its parameters."""
        if not self._nodes or self._part.is_terms or self._under_no_grad:
            return None  # a parameter's gradient is not that of one term, nor of a call that sends none
        return self._outline.gradients.of_parameters(self.parameters)

    @cached_property
    def passed_back(self) -> float | None:
        """The mean size of the gradient that it sends to its inputs, if it has no parameters to train."""
        if any(parameter.trainable for parameter in self.parameters) and not self._part.is_terms:
            return None
        return self._outline.gradients.passed_back(self._part.nodes)

    @cached_property
    def memory(self) -> int:
        return self._memory_of(self._nodes)

    def _memory_of(self, nodes: Iterable[Node]) -> int:
        return sum(self._graph.storages[index] for index in {index for node in nodes for index in node.saved})

    @cached_property
    def memory_text(self) -> str:
        nodes = self._graph.nodes
        turns = [self._memory_of(nodes[at] for item in turn for at in item.nodes) for turn in self._part.turns]
        each = f"{_range_text(turns, bytes_text)} each, " if len(turns) > 1 else ""
        return each + bytes_text(self.memory) + (" in all" if each else "")

    def gradient_text(self, number_text: Callable[[float], str]) -> str:
        """Of its parameters, or else what it passes back; with the range over its turns."""
        gradients, turns = self._outline.gradients, self._part.turns
        if self.gradient is not None:
            pooled, sizes = self.gradient, [gradients.of_parameters(self._parameters(turn)) for turn in turns]
        elif self.passed_back is not None:
            pooled = self.passed_back
            sizes = [gradients.passed_back([node for item in turn for node in item.nodes]) for turn in turns]
        else:
            return ""
        known = [size for size in sizes if size is not None]
        return f"{_range_text(known, number_text)} each" if len(set(known)) > 1 else number_text(pooled)

    @cached_property
    def distances(self) -> list[float]:
        """How far the outputs of its outermost measured modules differ between two runs."""
        known, found = self._outline.marks.distances, []
        is_removed = self._part.marks.uniform and self.marks[0].kind == "removed"  # another may have its path now
        pending = self._part.all_items if known and not is_removed else []
        while pending:
            item = pending.pop()
            if item.path in known:
                found.append(known[item.path])
            else:
                pending += item.children
        return found

    @property
    def distance_text(self) -> str:
        if not self.distances:
            return ""
        most, are_several = max(self.distances), len(self.distances) > 1
        output = "output" if self._part.is_module else "module output"  # ops are not measured
        if most < ROUNDING:
            return f"{output}s agree" if are_several else f"{output} agrees"
        if math.isinf(most):
            return f"{output} differs entirely"
        percent = wording.number_text(float(f"{100 * most:.2g}"))
        return f"{output}s differ by up to {percent}%" if are_several else f"{output} differs by {percent}%"

    @cached_property
    def details(self) -> list[Detail]:
        discarded, ops = self._outline.gradients.discarded, Counter(node.name for node in self._ops).most_common()
        rows = [
            *self._term_details(),
            self._module_paths(),
            Detail("in the first step", self.distance_text),
            Detail("run under", "no_grad" if self._under_no_grad else ""),
            _listed("ops", (name if count == 1 else f"{name} ×{count}" for name, count in ops), 8),
            _listed("output", map(shape_text, self._last_node.shapes if self._last_node else ())),
            _listed("dtype", (dtype for node in self._nodes for dtype in node.dtypes if dtype)),
            Detail("attributes", self._attributes()),
            Detail("constant", self.constants.note),
            _listed("parameters", map(_parameter_text, self.parameters), 8),
            _listed("uses, and does not hold", map(_parameter_text, self.borrowed), 8),
            _listed("optimizer", self._optimizers()),
            *self._gradient_details(),
            _listed("cleared before use", (p.name for p in self.parameters if p.name in discarded)),
            Detail("saved for backward", self.memory_text if self._graph.storages and self._ops else ""),
            _listed("source", filter(None, (node.source for node in self._ops)), 3),
        ]
        return [row for row in rows if row.value]

    def _gradient_details(self) -> list[Detail]:
        """Each parameter's own if they are few, and then the box's."""
        gradients, parameters = self._outline.gradients, self.parameters + self.borrowed
        rows = []
        if len(parameters) <= _MOST_OWN_GRADIENTS and (self.gradient is not None or self.borrowed):
            scope = "" if self.borrowed else paths.common(paths.parent(parameter.name) for parameter in parameters)
            for parameter in parameters:
                if (size := gradients.of_parameters([parameter])) is not None:
                    rows.append(Detail(f"gradient (RMS) of {paths.relative(parameter.name, scope)}", f"{size:.3g}"))
        text = self.gradient_text("{:.3g}".format)
        if self.gradient is None:
            rows.append(Detail("gradient passed back (mean absolute)", text))
        elif not rows:
            rows.append(Detail("gradient (RMS)", text))
        elif len(self.parameters) > 1:
            rows.append(Detail("gradient (RMS), pooled", text))
        return rows

    def _term_details(self) -> list[Detail]:
        if not (term := self._part.term):
            return []
        reach = self._outline.gradients.reach_of(term)
        return [
            Detail("term", wording.term_summary(term)),
            Detail("share", wording.share_detail(term)),
            _listed("trains", reach.trained, 8),
            _listed(NOT_UPDATED, reach.discarded, 8),
            Detail("written at", term.source),
        ]

    @cached_property
    def _last_node(self) -> Node | None:
        """Of the last item that has any. A reshape that merely rides along is not its result."""
        item = next((item for item in reversed(self._part.items) if item.nodes), None)
        if item is None:
            return None
        for index in sorted(item.nodes, reverse=True):
            node = self._graph.nodes[index]
            if index not in self._outline.reshapes.origin:
                return node
            if item.path and self._graph.is_within(node.call, item.call):
                return node
        return None

    def _module_paths(self) -> Detail:
        items = self._part.all_items
        if self._part.kind in ("term", "sum"):
            items = list(items[0].children)
        names = list(dict.fromkeys(filter(None, (item.path or self._graph.calls[item.call].path for item in items))))
        text = paths.summary(names)
        return Detail("module", text, names if text.endswith(" more") or "…" in text else ())

    def _attributes(self) -> str:
        """Only for a box of one op: of several, it would not be clear whose they are."""
        if self._last_node is None or self._last_node.kind == "input":
            return ""
        if sum(len(item.children) or 1 for item in self._part.body) != 1:
            return ""
        return ", ".join(f"{name}={value}" for name, value in self._last_node.attrs)

    def _optimizers(self) -> list[str]:
        optimizers = self._graph.model.optimizers
        if not optimizers or not self.parameters:
            return []
        holders = {index for parameter in self.parameters for index in parameter.optimizers}
        return [optimizers[index] for index in sorted(holders)] or ["none"]


def _count(parameters: Iterable[Parameter]) -> int:
    return sum(numel(parameter.shape) for parameter in parameters)


def _range_text(values: Sequence[Number], text: Callable[[Number], str]) -> str:
    return " to ".join(dict.fromkeys([text(min(values)), text(max(values))]))


def _parameter_text(parameter: Parameter) -> str:
    name = " = ".join((parameter.name or "unnamed", *parameter.aliases))
    return f"{name} {shape_text(parameter.shape)}{'' if parameter.trainable else ' frozen'}"
