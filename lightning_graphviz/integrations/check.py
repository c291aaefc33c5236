"""`check`: the findings, without Lightning."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from ..capture.recording import require_module, require_tensors
from ..capture.step import Setup
from ..capture.watch import Watch
from ..findings import Ignore
from ..values.errors import GraphError, require_count
from ..values.graph import Finding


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
    require_module(model)
    require_count("batches", batches)
    if not callable(step):
        raise GraphError(f"step must be a function that returns the loss, not a {type(step).__name__}")
    held = [optimizers] if isinstance(optimizers, Optimizer) else optimizers
    watch = Watch(Setup(model, held, automatic=False, source_lines=source_lines), Ignore(ignore))
    before = [(parameter, parameter.grad) for parameter in model.parameters()]
    try:
        for batch in range(batches):
            model.zero_grad()
            _run_batch(watch, step)
            capture = watch.judge(final=batch == batches - 1 or watch.evidence.reran_old_graph)
            if watch.done:
                break
    finally:
        watch.close()
        for parameter, gradient in before:
            parameter.grad = gradient
    return list(capture.warnings)


def _run_batch(watch: Watch, step: Callable[[], object]) -> None:
    watch.begin()
    losses = [loss for _, loss in require_tensors(step())]
    try:
        for loss in losses:
            watch.before_backward(loss)
            loss.backward(retain_graph=loss is not losses[-1])
            watch.after_backward()
    except RuntimeError as error:
        watch.end(whole=False)
        watch.blame(error)
        if not watch.evidence.reran_old_graph:
            raise
    else:
        watch.end()
