"""What the page says beside the picture of one loss: findings with their places, terms, and what trains what."""

from functools import cached_property
from typing import Any

from msgspec.structs import replace

from ...findings import judge_saved
from ...picture import term_labels
from ...values import paths
from ...values.graph import Capture, Finding, Graph, Model, Parameter
from ...values.nodes import Term
from ...values.regions import Spliced, splice, with_modules_around_regions
from ..report import finding_json
from ..training_table import NOT_UPDATED, discarded_parameters, reached_parameters

_MOST_MODULES = 8  # named for one optimizer
_NOT_JUDGED = "Not judged"


def _is_from_training(capture: Capture) -> bool:
    """The first release stored no observations, but it did store the optimizers."""
    return capture.observed is not None or capture.model.optimizers is not None


def judged(capture: Capture) -> Capture:
    """As far as it can be. The limits of a file that is not from training say what was not."""
    capture = judge_saved(capture)
    if _is_from_training(capture) or any(limit.startswith(_NOT_JUDGED) for limit in capture.limits):
        return capture
    return replace(capture, limits=(*capture.limits, f"{_NOT_JUDGED}, as this file is not from training."))


class _Loss:
    """One graph, as far as a finding's place in it goes."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @cached_property
    def reached(self) -> set[str]:
        return paths.with_ancestors(reached_parameters(self.graph))

    @cached_property
    def trained(self) -> set[str]:
        return paths.with_ancestors(reached_parameters(self.graph) - discarded_parameters(self.graph))

    @cached_property
    def called(self) -> set[str]:
        return paths.with_ancestors(call.path for call in self.graph.calls)

    @cached_property
    def _spliced(self) -> Spliced:
        return splice(with_modules_around_regions(self.graph))

    def target(self, finding: Finding) -> str:
        """Its first place in this loss, with the regions opened as in the picture; or nothing."""
        name = self.graph.name
        if all(loss != name for loss, _ in finding.places):
            return ""
        if finding.code == "dead-term" and any(term.name in finding.subjects[:1] for term in self.graph.terms):
            return f"term:{finding.subjects[0]}"
        places = (self._spliced.finding(finding) if self.graph.regions else finding).places
        return next((f"node:{node}" for loss, node in places if loss == name), "loss:")


class _Places:
    """Of the losses that are equally right for a finding, the one on show is taken."""

    def __init__(self, capture: Capture, shown: Graph) -> None:
        self._losses = [_Loss(graph) for graph in sorted(capture.graphs, key=lambda graph: graph is not shown)]
        parameters = (name for one in capture.model.parameters for name in (one.name, *one.aliases))
        self._known = paths.with_ancestors([*parameters, *(path for path, _ in capture.model.modules)])

    def of(self, finding: Finding) -> dict[str, str]:
        for loss in self._losses:
            if target := loss.target(finding):
                return {"loss": loss.graph.name, "target": target}
        # A subject may be an attribute, such as a list that keeps losses: its place is its module.
        steps = (step for subject in finding.subjects for step in paths.lineage(subject))
        path = next((step for step in steps if step in self._known), "")
        best = max(self._losses, key=lambda loss: (path in loss.trained, path in loss.reached, path in loss.called))
        return {"loss": best.graph.name, "target": f"path:{path}" if path else "loss:"}


def _finding_json(finding: Finding, capture: Capture, places: _Places) -> dict[str, object]:
    sources = (capture.graph(name).nodes[node].source for name, node in finding.places)
    return {
        **finding_json(finding),
        **places.of(finding),
        "step": capture.step if finding.step is None else finding.step,
        "source": finding.source or next(filter(None, sources), ""),
    }


def _term_json(term: Term) -> dict[str, object]:
    return {
        "name": term.name,
        "text": ", ".join(filter(None, [term_labels.summary(term), term_labels.share_and_place(term)])),
        "trains": [path or "the whole model" for path in term.trains],
        "source": term.source,
        "target": f"term:{term.name}",
    }


def _updater(parameter: Parameter, model: Model) -> str:
    if model.optimizers is None:
        return ""
    holders = " and ".join(model.optimizers[index] for index in parameter.optimizers)
    return f" through {holders}" if holders else " (reached, in no optimizer)"


def _trains_text(graph: Graph, model: Model) -> str:
    reached, discarded = reached_parameters(graph), discarded_parameters(graph)
    if not model.parameters:
        return "unknown, as the file does not have the model"
    measured = any(parameter.gradient is not None for parameter in model.parameters)
    groups: dict[str, list[str]] = {}
    for parameter in model.parameters:
        # Compiled code is linked also to parameters that it sends no gradient.
        if parameter.name in reached and not (measured and parameter.gradient is None):
            how = f" ({NOT_UPDATED})" if parameter.name in discarded else _updater(parameter, model)
            groups.setdefault(how, []).append(parameter.name)
    index = paths.Index(parameter.name for parameter in model.parameters)
    texts = (paths.summary(index.cover(names), _MOST_MODULES) + how for how, names in groups.items())
    return "; ".join(texts) or "nothing of the model"


def loss_panel(capture: Capture, graph: Graph) -> dict[str, Any]:
    places = _Places(capture, graph)
    return {
        "findings": [_finding_json(finding, capture, places) for finding in capture.findings],
        "judged": _is_from_training(capture),
        "limits": capture.limits,
        "terms": list(map(_term_json, graph.terms)),
        "trains": [{"loss": one.name, "text": _trains_text(one, capture.model)} for one in capture.graphs],
    }
