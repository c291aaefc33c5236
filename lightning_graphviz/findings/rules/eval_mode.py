"""`eval-mode`: a module is being trained with its dropout off, or with its batch norm on old statistics."""

from collections.abc import Iterator, Mapping, Set

from ...values import paths
from ...values.flat_settings import by_module
from ...values.graph import Graph
from ...values.nodes import Node
from ...values.ops import op_name
from ...values.settings import ModuleSettings
from ..case import Case
from ..rule import Confirmation, Rule, Suspicion

_RATES = ("dropout", "attention_dropout", "activation_dropout")  # of modules that call dropout as a function


def _applies_dropout(module: ModuleSettings) -> bool:
    """An RNN's dropout lies between its layers, so one layer has none."""
    entries = dict(module.entries)
    has_rate = any(isinstance(rate, float) and 0 < rate < 1 for rate in map(entries.get, _RATES))
    return has_rate and entries.get("num_layers") != 1


def _drops_values(graph: Graph, node: Node) -> bool:
    """On the CPU a dropout is a product with a mask, which torch 2.4 does not show as saved."""
    name, attrs = op_name(node.name), dict(node.attrs)
    if name == "Mul":
        return None in node.inputs and node.constant is None and bool(node.saved or not graph.storages)
    return name == "Dropout" or bool(attrs.get("dropout_p") or (attrs.get("dropout") and attrs.get("train")))


def _from_ops(case: Case, in_eval: Mapping[str, ModuleSettings], dropouts: Set[str]) -> tuple[list[str], set[str]]:
    """The batch norms that ran; and those of them and of the dropouts whose ops show that they were in train mode."""
    norms, toggled = [], set()
    for graph in case.capture.graphs:
        for node in graph.nodes:
            path = graph.call_of(node).path
            if node.kind != "op" or path not in in_eval:
                continue
            if "BatchNorm" in node.name and ("track_running_stats", True) in in_eval[path].entries:
                norms.append(path)
                is_active = ("training", True) in node.attrs
            else:
                is_active = path in dropouts and _drops_values(graph, node)
            if is_active:
                toggled.add(path)
    return norms, toggled


def _holders(names: Set[str]) -> set[str]:
    """The modules, the model among them, that have any of these parameters."""
    return paths.with_ancestors(names) | {""} if names else set()


class _Layers:
    """Tells whether the layers around a dropout or a norm are trained. Only weights of rank 2 or more make a layer."""

    def __init__(self, case: Case, in_eval: Set[str]) -> None:
        weights = {p.name for p in case.model.parameters if len(p.shape or ()) > 1}
        frozen, trained = case.frozen, case.trained & weights
        self._with_weights, self._with_trained = _holders(weights), _holders(trained)
        self._with_frozen = _holders(frozen & weights)
        self._frozen_norms = {paths.parent(name) for name in frozen}
        self._with_trained_in_eval = _holders({name for name in trained if paths.parent(name) in in_eval})
        self._with_trained_member = {paths.parent(path) for path in self._with_trained_in_eval - self._with_frozen}

    def _around(self, path: str) -> str:
        return paths.nearest(path, self._with_weights)

    def is_trained_around_dropout(self, path: str) -> bool:
        """A frozen base may be in eval mode on purpose, with adapters in its layers. Their own dropout counts."""
        owner = self._around(path)
        return owner in (self._with_trained_member if owner in self._with_frozen else self._with_trained)

    def is_trained_around_norm(self, path: str) -> bool:
        """A norm that is frozen, or in eval mode while its neighbours are not, is held so on purpose."""
        is_alone = self._around(path) not in self._with_trained_in_eval
        return not is_alone and path not in self._frozen_norms and self.is_trained_around_dropout(path)


def _largest_in_eval(path: str, in_eval: Set[str]) -> str:
    while path and paths.parent(path) in in_eval:
        path = paths.parent(path)
    return path


def _message(subjects: list[str], dropouts: list[str], norms: list[str], since: int | None) -> str:
    effects = []
    if dropouts:
        effects.append(f"the dropout of {paths.summary(filter(None, dropouts), 2) or 'the model'} is off")
    if norms:
        effects.append(f"the batch norm {paths.summary(norms, 2)} neither uses nor learns the batch's statistics")
    when, cure = "during training", "from_pretrained or your own eval(); Lightning does not"
    if since is not None:
        when, cure = f"from step {since} on", "a validation or any other eval()"
    who = paths.summary(subjects) or "The model"
    return f"{who} is in eval mode {when}, so {', and '.join(effects)}. Call train() on it after {cure}."


def _has_stepped(case: Case) -> bool:
    return any(index in case.observed.loop.stepped for one in case.model.parameters for index in one.optimizers)


def _is_after_training(case: Case) -> bool:
    """Backward passes may go on with no more steps, as for saliency maps."""
    return case.capture.step > 0 and case.observed.final and bool(case.model.optimizers) and not _has_stepped(case)


def _find(case: Case) -> Iterator[Suspicion]:
    observed = case.observed
    modules = {path: module for path, module in by_module(case.model).items() if not module.training}
    ran = [call.path for graph in case.capture.graphs for call in graph.calls if call.path in modules]
    # Modules that are a dropout, or that apply one themselves, as attention and RNNs do.
    dropouts = [path for path in observed.forward.dropouts_in_eval if path in modules]
    dropouts += [path for path in ran if _applies_dropout(modules[path])]
    if not (ran or dropouts) or all(loss.measured.unused for loss in case.losses) or _is_after_training(case):
        return
    (norms, active), layers = _from_ops(case, modules, set(dropouts)), _Layers(case, modules.keys())
    tops = {path: _largest_in_eval(path, modules.keys()) for path in (*dropouts, *norms)}
    toggled = {tops[path] for path in active}
    dropouts = [path for path in dropouts if tops[path] not in toggled and layers.is_trained_around_dropout(path)]
    norms = [path for path in norms if tops[path] not in toggled and layers.is_trained_around_norm(path)]
    if concerned := dict.fromkeys(tops[path] for path in (*dropouts, *norms)):
        subjects = [] if "" in concerned else list(concerned)
        # Until an optimizer steps, the pass may yet turn out to update nothing, as that of an attack does not.
        proof = Confirmation.PROOF if _has_stepped(case) or not case.model.optimizers else None
        since = next((episode.step for episode in observed.episodes_of("eval")), None)
        yield Suspicion(subjects, _message(subjects, dropouts, norms, since), confirmed_by=proof, step=since)


RULE = Rule("eval-mode", _find, confirmed_by=Confirmation.NO_DISPROOF)
