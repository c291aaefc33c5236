"""The ops that Accelerate and the Transformers Trainer put above the user's loss, known by who calls `backward`."""

from types import FrameType

from ..capture.events import Scaling
from ..capture.user_code import stack_of


def _of_transformers(training_step: FrameType) -> list[Scaling]:
    """It either divides by the accumulation, or has the model count tokens and multiplies by the processes."""
    trainer, tokens = training_step.f_locals["self"], training_step.f_locals.get("num_items_in_batch")
    own_loss = getattr(trainer, "compute_loss_func", None) is not None
    counts_tokens = own_loss or (tokens is not None and getattr(trainer, "model_accepts_loss_kwargs", False))
    declared = getattr(trainer, "loss_is_scaled_for_ga", None)
    scalings = []
    if not (counts_tokens if declared is None else declared):
        batches = getattr(trainer, "current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
        scalings.append(Scaling("Div", batches))
    if counts_tokens and tokens is not None and getattr(trainer.args, "average_tokens_across_devices", False):
        scalings.append(Scaling("Mul", max(trainer.accelerator.num_processes, trainer.args.n_gpu)))
    return scalings


def scalings_by_callers(backward: FrameType) -> list[Scaling]:
    """Outermost first."""
    scalings = []
    for frame in stack_of(backward):
        function = frame.f_code.co_name
        if function == "backward" and frame.f_globals.get("__name__") == "accelerate.accelerator":
            scalings.append(Scaling("Div", frame.f_locals["self"].gradient_accumulation_steps))
        elif function == "training_step" and frame.f_globals.get("__name__") == "transformers.trainer":
            scalings += _of_transformers(frame)
    return scalings
