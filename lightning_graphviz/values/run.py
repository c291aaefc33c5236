"""A run: what one model's training left behind, through any resumes."""

from msgspec.structs import replace

from .base import Value
from .graph import Capture, Finding
from .history import History
from .loss_names import loss_names, parameters_in


class Run(Value, frozen=True):
    identity: str  # empty if it was stored without one
    captures: tuple[Capture, ...]  # in the order in which they were taken
    history: History = History()

    def with_all_losses(self, capture: Capture) -> Capture:
        """One of its captures, with the losses that take turns with that one's, as an actor's does with a critic's."""
        if len(self.history.of_kind("loss")) < 2:
            return capture
        graphs, parameters = list(capture.graphs), {one.name: one for one in capture.model.parameters}
        for other in self.captures:
            if other.is_partial or other.model.optimizers != capture.model.optimizers:
                continue
            known = [parameters_in(graph) for graph in graphs]
            graphs += [graph for graph in other.graphs if parameters_in(graph) not in known]
            for one in other.model.parameters:
                if one.name in parameters and parameters[one.name].gradient is None and one.gradient is not None:
                    parameters[one.name] = one
        model = replace(capture.model, parameters=tuple(parameters.values()))
        named = (replace(graph, name=name, model=model) for graph, name in zip(graphs, loss_names(graphs)))
        return replace(capture, graphs=tuple(named), model=model, findings=())

    def completed(self, capture: Capture) -> Capture:
        """One of its captures, with what the others and the history know."""
        own = {(finding.code, finding.subjects) for finding in capture.warnings}
        others = [
            replace(finding, step=step if finding.step is None else finding.step)
            for finding, step in self._dated_warnings()
            if (finding.code, finding.subjects) not in own
        ]
        numbers = next((one.numbers for one in (*self.captures, capture) if one.numbers), None)
        return replace(capture, history=self.history, numbers=numbers, run_warnings=tuple(others))

    def graphs_that_lack_in(self, other: "Run", step: int) -> list[Capture]:
        """Its whole captures after a step whose graph the other run never has, though it came as far."""
        known, last = {capture.fingerprint for capture in other.captures}, other.history.spans[-1].last
        whole = (capture for capture in self.captures if not capture.is_partial)
        return [capture for capture in whole if step < capture.step <= last and capture.fingerprint not in known]

    def whole_before(self, capture: Capture) -> Capture:
        """Or else itself."""
        return next((one for one in reversed(self.captures) if one.step < capture.step and not one.is_partial), capture)

    @property
    def warnings(self) -> tuple[Finding, ...]:
        return tuple(finding for finding, _ in self._dated_warnings())

    def _dated_warnings(self) -> list[tuple[Finding, int]]:
        """Each from the first capture that has it, with that one's step."""
        warnings: list[tuple[Finding, int]] = []
        for capture in self.captures:
            known = {(finding.code, finding.subjects) for finding, _ in warnings}
            warnings += [(one, capture.step) for one in capture.warnings if (one.code, one.subjects) not in known]
        return warnings
