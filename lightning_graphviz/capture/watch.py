"""Follows one capture: records its batch, then looks cheaply at a few more before it judges."""

from collections.abc import Callable

from msgspec.structs import replace
from torch import Tensor

from ..findings import Ignore, judge
from ..findings.evidence import LOSS, Evidence
from ..values.graph import Capture
from . import private
from .holders import count_old_ops, graph_holders
from .inventory import Inventory
from .private import Edge
from .probes import gradient_norms, sample
from .raw import RawBackward
from .recording import edge_of, require_gradient
from .step import Setup, Step
from .walk import unwrap

MOST_BATCHES = 12


class Watch:
    """Call `begin`, then the backward pair for each pass, then `end`, for each batch until `done`."""

    def __init__(self, setup: Setup, ignore: Ignore) -> None:
        self.capture: Capture | None = None
        self.evidence = Evidence()
        self.done = False
        self.crashed_ddp = False
        self._setup, self._ignore = setup, ignore
        self._step: Step | None = None
        self._raw: RawBackward | None = None
        self._inventory = Inventory(None)
        self._samples: dict[str, list[float]] = {}
        self._doubtful = False
        self._canary: Callable[[], object] = lambda: None
        self._graph_kept = False  # did the captured batch's graph outlive it? If not, nothing leaks
        self._first_op = 0  # of this batch
        self._old_in_loss: int | None = None
        self._backward_done = False
        self._failure: Exception | None = None  # from inside a backward pass, where it must not be raised

    def begin(self) -> None:
        self.close()
        self._first_op = (private.op_counter() or int)()
        self._old_in_loss, self._backward_done = None, False
        if self.capture is None:
            self._step = Step(self._setup)
            self._inventory = self._step.inventory
        elif self.evidence.batches == 1:
            self._graph_kept = self._canary() is not None
        if not self._setup.automatic:
            self._raw = RawBackward(
                lambda loss: self._deferring(lambda: self._see(loss, edge_of(loss), 1.0)),
                lambda: self._deferring(self.after_backward),
            )

    def close(self) -> None:
        """Remove every hook."""
        if self._step:
            self._step.close()
        if self._raw:
            self._raw.remove()
        self._step = self._raw = None

    def _deferring(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._failure = self._failure or error.with_traceback(None)

    def before_backward(self, loss: Tensor, added: int = 0, scale: float = 1.0) -> None:
        """The trainer has put `added` ops above the user's loss, which multiply it by `scale`."""
        require_gradient([loss])
        edge = edge_of(loss)
        for _ in range(added):
            edge = unwrap(edge[0].next_functions[0])
        if self._raw:
            self._raw.announced = True
        self._see(loss, edge, scale)

    def _see(self, loss: Tensor, edge: Edge, scale: float) -> None:
        if self._step:
            self._step.before_backward(loss, edge, scale)
        elif self._may_grow(LOSS):
            old = count_old_ops([edge[0]], self._first_op, self._setup.max_nodes)
            self._old_in_loss = max(old, self._old_in_loss or 0)

    def after_backward(self) -> None:
        self._backward_done = True
        if self._raw:
            self._raw.announced = False
        if self._step:
            self._step.after_backward()
        elif self._doubtful and self.evidence.visible:
            silent = {name: p for name, p in self._inventory.named().items() if name not in self.evidence.nonzero}
            norms = gradient_norms(silent)
            self.evidence.reached.update(norms)
            self.evidence.nonzero.update(name for name, norm in norms.items() if norm)

    def _may_grow(self, holder: str) -> bool:
        return (self.evidence.batches == 1 and self._graph_kept) or holder in self.evidence.growth

    def end(self, *, whole: bool = True) -> None:
        """`whole` is False if an exception ended the batch."""
        step, evidence = self._step, self.evidence
        self.close()
        if self._failure:
            raise self._failure
        if step is None:
            self._look_again()
        elif found := step.finish():
            self.capture, self.evidence = found
            self.evidence.stepped, self.evidence.whole = evidence.stepped, whole and self._backward_done
            self._inventory, self._samples, self._canary = step.inventory, step.samples, step.canary
        parameters = self._inventory.named() if self._samples else {}
        self.evidence.updated.update(
            name for name, was in self._samples.items() if repr(sample(parameters[name])) != repr(was)
        )

    def _look_again(self) -> None:
        """A holder stays a suspect while it keeps more old ops than it did a batch ago."""
        evidence = self.evidence
        if self._may_grow(LOSS) or evidence.growth:
            holders = graph_holders(self._inventory)
            limit = self._setup.max_nodes
            counts = {
                name: count_old_ops(roots, self._first_op, limit)
                for name, roots in holders.items()
                if self._may_grow(name)
            }
            counts[LOSS] = self._old_in_loss or 0
            past = evidence.growth
            evidence.growth = {
                name: [*past.get(name, []), n] for name, n in counts.items() if n > past.get(name, [0])[-1]
            }
        evidence.batches += 1

    def judge(self, *, final: bool = False) -> Capture:
        """The capture with its findings as they stand. `final` says that no batch will follow."""
        assert self.capture
        evidence = self.evidence
        final = final or evidence.batches >= MOST_BATCHES
        if evidence.batches == 1 or self._doubtful or evidence.growth:
            findings, self._doubtful = judge(self.capture, evidence, self._ignore, final=final)
            if findings != self.capture.findings:
                self.capture = replace(self.capture, findings=findings)
        self.done = final or (evidence.batches > 1 and not self._doubtful)  # a leak shows in the second batch
        return self.capture

    def blame(self, error: BaseException) -> None:
        """Learn from the error that ended training."""
        text = str(error)
        if "through the graph a second time" in text or "modified by an inplace operation" in text:
            self.evidence.reran_old_graph = LOSS in self.evidence.growth
        if "not used in producing" in text or "Expected to have finished reduction" in text:
            self.evidence.ddp_fails = self.crashed_ddp = self._doubtful = True
