"""`check`: the adapter that runs a step by itself, for tests."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from ..capture.events import Backward, Batch, Training
from ..capture.mode import own_work, this_thread
from ..capture.trace import require_module, require_tensors
from ..monitor import console
from ..monitor.monitor import Monitor
from ..monitor.options import checked_options
from ..values.errors import GraphError, require_count
from ..values.graph import Finding
from ..values.text import printable
from .watch import checked_optimizers


def check(
    model: nn.Module,
    step: Callable[[], Tensor | Sequence[Tensor]],
    optimizers: Optimizer | Sequence[Optimizer] | None = None,
    *,
    batches: int = 5,
    ignore: str | Iterable[str] = (),
    source_lines: bool = False,
) -> list[Finding]:
    """The warnings about a model's training step: `assert not check(model, lambda: loss_of(batch))`.

    `step` runs the forward pass and returns the loss, or several. It is called, and its losses are
    backpropagated, until the findings are certain or `batches` times. No optimizer steps, and the
    parameters' `.grad` are put back.
    """
    training = Training(require_module(model), checked_optimizers(optimizers))
    require_count("batches", batches)
    if not callable(step):
        raise GraphError(f"step must be a function that returns the loss, not a {type(step).__name__}")
    options = checked_options({"ignore": ignore, "source_lines": source_lines, "max_nodes": None, "follow": False})
    monitor = Monitor(options, lambda: training, quiet=True, patient=True)
    before = [(parameter, parameter.grad) for parameter in model.parameters()]
    try:
        for batch in range(batches):
            model.zero_grad()
            _run_batch(monitor, Batch(batch), step)
            if monitor.is_done:
                break
        own_work(monitor.conclude)
    except Exception as error:
        own_work(monitor.conclude, error)
        if not any(finding.code == "graph-leak" for finding in _warnings(monitor)):  # which explains the error
            for finding in _warnings(monitor):  # they can't be returned, and may say why
                console.warn(printable(str(finding)))
            raise
    finally:
        monitor.stop()
        this_thread.mode.leave()
        for parameter, gradient in before:
            parameter.grad = gradient
    return _warnings(monitor)


def _warnings(monitor: Monitor) -> list[Finding]:
    return list(monitor.capture.warnings) if monitor.capture else []


def _run_batch(monitor: Monitor, batch: Batch, step: Callable[[], object]) -> None:
    """Not under the monitor's guard: here a failure is the caller's to see."""
    own_work(monitor.batch_begins, batch)
    losses = [loss for _, loss in require_tensors(step())]
    for loss in losses:
        own_work(monitor.backward_begins, Backward([loss]))
        loss.backward(retain_graph=loss is not losses[-1])
        own_work(monitor.backward_ends)
    own_work(monitor.batch_ends)
