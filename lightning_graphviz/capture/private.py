"""Every private torch API that we use. Where one may be missing, its function says what is lost."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial, wraps
from itertools import count
from types import CodeType, FrameType
from typing import Any, NamedTuple, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data.dataloader import _BaseDataLoaderIter

from .interruptions import let_through

GradFn = Any  # torch has no usable type for a grad_fn node
Edge = tuple[GradFn, int]

Arguments = ParamSpec("Arguments")
Function = TypeVar("Function", bound=Callable[..., object])

_FRAME_EVALUATION: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
_PLAIN_TENSORS = (Tensor, nn.Parameter)  # a subclass's storage may be a stand-in for others

_FETCH_CODE = _BaseDataLoaderIter.__next__.__code__

PACKED = object()  # a saved tensor that can't be seen without running the user's unpack hook
CUSTOM_SAVED = "_raw_saved_tensors"  # the field for a custom Function's `save_for_backward`

# The attributes under which wrappers hold a module. They are left out of paths.
WRAPPER_NAMES = frozenset(
    {
        "_orig_mod",  # torch.compile
        "_fsdp_wrapped_module",
        "_checkpoint_wrapped_module",
        "_forward_module",  # Fabric, which holds a model under both names
        "_original_module",
    }
)


def op_counter() -> Callable[[], int]:
    """A function for the number that this thread's next op will get. Without it, modules are inferred."""
    return getattr(torch._C._autograd, "_get_sequence_nr", lambda: 0)


def op_numbers(fns: Iterable[GradFn]) -> dict[GradFn, int]:
    """The number that each op got. Without them, ops come in depth-first order."""
    try:
        return {fn: fn._sequence_nr() for fn in fns}
    except AttributeError:
        return {}


def output_metadata(fn: GradFn) -> Any:
    """Has the `shape` and `dtype` of each forward output. Without it, ops have neither."""
    return getattr(fn, "_input_metadata", ())


class SavedFields(NamedTuple):
    """What a class of op saves, as pairs of a name and the attribute that holds it."""

    plain: tuple[tuple[str, str], ...]
    tensors: tuple[tuple[str, str], ...]


# Weak, as a custom Function's class may be made for one call and hold tensors in its closures.
_SAVED_FIELDS: WeakKeyDictionary[type, SavedFields] = WeakKeyDictionary()


def saved_fields(kind: type) -> SavedFields:
    """Reading a `_saved_` tensor reruns a checkpointed block, so tensors go by their `_raw_saved_` twin."""
    if kind not in _SAVED_FIELDS:
        fields = dir(kind)
        tensors = [field for field in fields if field.startswith("_raw_saved_")]
        plain = [field for field in fields if field.startswith("_saved_") and f"_raw{field}" not in tensors]
        _SAVED_FIELDS[kind] = SavedFields(
            plain=tuple((field.removeprefix("_saved_"), field) for field in plain),
            tensors=tuple((field.removeprefix("_raw_saved_"), field) for field in tensors),
        )
    return _SAVED_FIELDS[kind]


def peek_saved(fn: GradFn, field: str) -> list[Any]:
    """What a `_raw_saved_` field holds: tensors, None, or whatever a hook packed."""
    try:
        raw = getattr(fn, field)
        return [saved.data for saved in raw] if type(raw) is tuple else [raw.data]
    except RuntimeError as error:  # freed by a backward pass
        let_through(error)
        return []
    except AttributeError:
        return [PACKED]


def unpack_saved(fn: GradFn, field: str) -> Any:
    """The saved tensor or tensors themselves where that runs no hook, or else what `peek_saved` sees."""
    try:
        raw = getattr(fn, field)
    except RuntimeError as error:
        let_through(error)
        return None
    several = type(raw) is tuple
    if all(getattr(saved, "unpack_hook", PACKED) is None for saved in (raw if several else [raw])):
        try:
            return fn.saved_tensors if is_custom(fn) else getattr(fn, field[4:])
        except RuntimeError as error:  # freed, or changed in place since
            let_through(error)
    seen = [value if value is None or isinstance(value, Tensor) else PACKED for value in peek_saved(fn, field)]
    return tuple(seen) if several else next(iter(seen), None)


def storage_of(tensor: Any) -> tuple[int, int] | None:
    """An identity for a tensor's storage, and its bytes; None if it has none, as sparse tensors do."""
    if type(tensor) not in _PLAIN_TENSORS:
        return None
    try:
        storage = tensor.untyped_storage()
        return storage.data_ptr(), storage.nbytes()
    except RuntimeError as error:
        let_through(error)
        return None


def saved_storages(fn: GradFn, fields: Iterable[str]) -> list[tuple[int, int]]:
    """`storage_of` all that `peek_saved` sees in the fields. It is one loop, as it runs for every saved tensor."""
    found = []
    for field in fields:
        try:
            raw = getattr(fn, field)
        except (RuntimeError, AttributeError) as error:  # freed by a backward pass, or not shown by this torch
            let_through(error)
            continue
        for saved in raw if type(raw) is tuple else (raw,):
            try:
                if type(tensor := saved.data) in _PLAIN_TENSORS:
                    storage = tensor.untyped_storage()
                    found.append((storage.data_ptr(), storage.nbytes()))
            except (RuntimeError, AttributeError) as error:  # as above, or it has no storage
                let_through(error)
    return found


# In it, tensors of a subclass act as plain ones. Outside, one that rewraps its results adds ops as it is read.
subclasses_off: Callable[[], AbstractContextManager[object]] = torch._C.DisableTorchFunctionSubclass


def view_base(tensor: Tensor) -> Tensor | None:
    if type(tensor) is Tensor:
        return tensor._base
    with subclasses_off():
        return getattr(tensor, "_base", None)


def is_ordinary(tensor: Tensor) -> bool:
    """Is it dense, with no code of its own below the dispatcher?"""
    has_own_ops = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not has_own_ops and tensor.layout is torch.strided and not tensor.is_nested


def draws_numbers(function: Any, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    """Attention is tagged as random also if it has no dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(function, "tags", ()):
        return False
    names = [argument.name for argument in function._schema.arguments]
    return "dropout_p" not in names or bool((dict(zip(names, args)) | kwargs).get("dropout_p"))


def may_round_coarsely(device: torch.device) -> bool:
    """May products of float32 be computed in TF32 or bfloat16 there?"""
    try:
        is_lowered = torch.get_float32_matmul_precision() != "highest"
        return is_lowered or (device.type == "cuda" and torch.backends.cudnn.allow_tf32)
    except RuntimeError as error:  # it was set for single backends, which is done to lower it
        let_through(error)
        return True


def scaler_found_overflow(optimizer: torch.optim.Optimizer) -> bool:
    """A fused optimizer is called all the same, and leaves the weights alone."""
    found = vars(optimizer).get("found_inf")
    return isinstance(found, Tensor) and bool(found.any())


def fetching_sampler(frames: Iterable[FrameType]) -> object:
    """Of the DataLoader's iterator whose `__next__` is among the frames."""
    fetching = next((frame for frame in frames if frame.f_code is _FETCH_CODE), None)
    return getattr(fetching.f_locals.get("self"), "_index_sampler", None) if fetching else None


def is_custom(fn: GradFn) -> bool:
    return isinstance(fn, torch.autograd.function.BackwardCFunction)


def in_custom_forward() -> bool:
    """Is a custom Function's forward running? It turns forward-mode AD off, as `no_grad` does not."""
    enabled = getattr(torch._C, "_is_fwd_grad_enabled", None)
    return enabled is not None and not enabled() and not torch.is_inference_mode_enabled()


def own_members(module: nn.Module) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """A module's own children and parameters, ties included. The public way is five times as slow."""
    try:
        return module._modules, module._parameters
    except AttributeError:
        return dict(module.named_children()), dict(module.named_parameters(recurse=False, remove_duplicate=False))


def fsdp2_stand_ins(module: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor that FSDP2 puts in the place of a sharded parameter for a while, with that parameter."""
    state = module._get_fsdp_state()
    for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
        for one in group.fsdp_params:
            for name in ("_unsharded_param", "_sharded_post_forward_param"):
                if (stand_in := getattr(one, name, None)) is not None:
                    yield stand_in, one.sharded_param


def fsdp1_flat_parameter(wrapper: nn.Module) -> tuple[Tensor, set[int]] | None:
    """With `use_orig_params` no module lists it. It comes with the ids of the parameters and views that it holds."""
    flat = getattr(vars(wrapper).get("_handle"), "flat_param", None)
    if flat is None or flat._params is None:
        return None
    return flat, set(map(id, [*flat._params, *(flat._tensors or ())]))


def group_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def averages_every_gradient(ddp: nn.Module) -> bool:
    """Not with a hook for local SGD, or one of the user's own."""
    homes = (str(getattr(hook, "__module__", "")) for hook, _ in getattr(ddp, "_comm_hooks", ()))
    return all(home.endswith((".default_hooks", ".powerSGD_hook")) for home in homes)


def scheduler_parts(scheduler: object) -> list[object]:
    """The schedulers that a chain or a sequence is made of."""
    parts = getattr(scheduler, "__dict__", {}).get("_schedulers")
    return list(parts) if isinstance(parts, (list, tuple)) else []


def never_compiled(function: Function, *, nor_callees: bool = True) -> Function:
    """Keep `torch.compile` from taking up a function that is called from the middle of compiled code."""
    frames = _FRAME_EVALUATION
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        callees = skip if nor_callees else frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, callees))
    elif hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)
    return function


def outside_compiler(function: Callable[Arguments, Any]) -> Callable[Arguments, Any]:
    """As `never_compiled`, for all that the function calls too. Where the compiler inlines it, it does nothing.

    `torch.compiler.disable` would break the user's graph there.
    """
    set_compiler = getattr(_FRAME_EVALUATION, "set_eval_frame", lambda _: None)

    @never_compiled
    def shielded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return None
        compiler = set_compiler(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_compiler(compiler)

    return wraps(function)(shielded)


def backward_is_compiled() -> bool:
    """Is compiled autograd on? It would trace each hook that we put on the graph."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return any(getattr(module, f"compiled_autograd_enabled{ending}", False) for ending in ("", "_force_eager"))


def may_have_constant(fn: GradFn, number: float) -> bool:
    """Is a product's or quotient's other side this plain number? True where that can't be seen."""
    other = next(iter(peek_saved(fn, "_raw_saved_other")), PACKED)
    if not isinstance(other, Tensor):
        return other is PACKED
    return other.ndim == 0 and other.is_cpu and not is_freed(other) and other.item() == number


def plain_exponent(fn: GradFn) -> float | None:
    """That of a power whose exponent is a number, not a tensor."""
    exponent = None if hasattr(type(fn), "_raw_saved_exponent") else getattr(fn, "_saved_exponent", None)
    if not isinstance(exponent, (int, float)):
        return None
    return exponent - 2**64 if exponent >= 2**63 else exponent  # torch hands negative numbers back unsigned


def saves_without_hooks(fn: GradFn) -> bool:
    """Can the op's saved tensors be unpacked without running the user's code? False where that can't be seen."""
    fields = (field for _, field in saved_fields(type(fn)).tensors)
    return all(getattr(getattr(fn, field), "unpack_hook", PACKED) is None for field in fields)


def stamp_of(tensor: Tensor) -> tuple[int, int]:
    """It changes when the tensor is replaced or written to, except through `.data`."""
    if type(tensor) is Tensor or not hasattr(tensor, "_local_tensor"):
        return id(tensor), tensor._version
    return id(tensor), tensor._version + tensor._local_tensor._version  # FSDP2 adds to a DTensor's part directly


# torch wraps every optimizer's `step` in this.
STEP_CODE: CodeType = torch.optim.Optimizer.profile_hook_step(print).__code__


def stepping_optimizer(frames: Iterable[FrameType]) -> torch.optim.Optimizer | None:
    """The outermost whose `step` is among the frames."""
    steps = [frame for frame in frames if frame.f_code is STEP_CODE]
    return steps[-1].f_locals.get("self") if steps else None


def saved_operand(fn: GradFn, *, left: bool) -> float | None:
    """One side of a product or quotient, if it is a number that can be read without a hook or an accelerator."""
    try:
        saved = fn._raw_saved_self if left else fn._raw_saved_other
        tensor = saved.data
        if type(tensor) is not Tensor or tensor.ndim or not tensor.is_cpu or saved.unpack_hook is not None:
            return None
        number = None if is_freed(tensor) else tensor.item()
    except (RuntimeError, AttributeError) as error:  # freed by a backward pass, or not shown by this torch
        let_through(error)
        return None
    return None if number is None or isinstance(number, complex) else float(number)


def saved_tensors(fn: GradFn) -> dict[str, Tensor]:
    """By name, those that can be seen without running a hook."""
    seen = ((name, peek_saved(fn, field)) for name, field in saved_fields(type(fn)).tensors)
    return {name: found[0] for name, found in seen if len(found) == 1 and _is_readable(found[0])}


def _is_readable(tensor: Any) -> bool:
    return type(tensor) in _PLAIN_TENSORS and not is_freed(tensor)


def is_freed(tensor: Any) -> bool:
    """FSDP frees a weight's storage under its views, and reading one of those is a segmentation fault."""
    if not isinstance(tensor, Tensor):
        return False
    with subclasses_off():
        storage = storage_of(getattr(tensor, "_local_tensor", tensor).data)  # a DTensor's part is a plain one
        return storage is not None and storage[1] == 0 and tensor.numel() > 0


def may_be_called(fn: GradFn) -> bool:
    """Would that read neither freed storage, nor run a hook of the user's?"""
    saved = (tensor for _, field in saved_fields(type(fn)).tensors for tensor in peek_saved(fn, field))
    return saves_without_hooks(fn) and not any(map(is_freed, saved))


def _backward_info(fn: GradFn) -> object:
    return getattr(getattr(fn, "_forward_cls", None), "_lazy_backward_info", None)


def compiled_backward_nodes(fn: GradFn) -> list[Any]:
    """The FX nodes of compiled code's backward. There are none if it came from torch's cache, which keeps them bare."""
    info = _backward_info(fn)
    module = getattr(info, "bw_module", None)
    return list(module.graph.nodes) if module else []


def compiled_backward_code(fn: GradFn) -> str:
    """The Python source of compiled code's backward, also if that came from torch's cache. Nothing is unpacked."""
    info = _backward_info(fn)
    if module := getattr(info, "bw_module", None):
        return str(module.code)
    packed = getattr(getattr(getattr(info, "bw_module_fn", None), "__self__", None), "args", None)
    return str(packed[0].get("_code", "")) if packed else ""


def inductor_cache_folder() -> str | None:
    """None unless inductor is in use, and caches whole backward graphs."""
    config = sys.modules.get("torch._functorch.config")
    if "torch._inductor.compile_fx" not in sys.modules or not getattr(config, "enable_autograd_cache", False):
        return None
    return os.environ.get("TORCHINDUCTOR_CACHE_DIR")  # inductor sets it


def compiled_output_slots(fn: GradFn, tangents: Sequence[Any]) -> list[int] | None:
    """Which output of compiled code each FX placeholder has the gradient of. None where that can't be seen."""
    outputs = [getattr(tangent.meta.get("desc"), "output", None) for tangent in tangents]
    if not outputs or None in outputs or fn._forward_cls.maybe_subclass_metadata is not None:
        return None
    # The node's outputs are the changed arguments, then the results, then the bases of results that are views.
    metadata = fn._forward_cls.metadata
    changed = list(metadata.mutated_inp_runtime_indices)
    bases = count(len(changed) + metadata.num_outputs)
    slot_by_kind: dict[str, Callable[[Any], int]] = {
        "InputMutationAOTOutput": lambda output: changed.index(output.mutated_input.idx),
        "PlainAOTOutput": lambda output: len(changed) + output.idx,
        "IntermediateBaseAOTOutput": lambda _: next(bases),
    }
    return [slot_by_kind[type(output).__name__](output) for output in outputs]


def fx_arguments(node: Any) -> dict[str, Any]:
    """Those of an FX node by name, with defaults; or by position, if it calls no operator of torch."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return {str(position): value for position, value in enumerate(node.args)} | dict(node.kwargs)
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    return defaults | dict(zip(defaults, node.args)) | dict(node.kwargs)


def words_of_expression(expression: str) -> list[str]:
    """The names and indices by which the compiler reached a module, without those of wrappers."""
    words = re.findall(r"[\w-]+", expression)
    return [word for word in words if word not in WRAPPER_NAMES and word not in ("getattr", "_modules")]


class Rerun(NamedTuple):
    """A reentrant checkpoint's node, with the arguments and results of its block's second run."""

    fn: GradFn
    inputs: Sequence[Any]
    outputs: Sequence[Any]


def checkpoint_rerun(caller: FrameType) -> Rerun | None:
    """If this is the frame of such a checkpoint's `backward`, as that starts its inner pass."""
    if caller.f_code.co_name != "backward" or "detached_inputs" not in caller.f_code.co_varnames:
        return None
    found: list[Any] = [caller.f_locals.get(name) for name in ("ctx", "detached_inputs", "outputs")]
    return Rerun(*found) if is_custom(found[0]) and all(type(one) in (tuple, list) for one in found[1:]) else None


def checkpoint_block(forward: FrameType) -> tuple[object, bool] | None:
    """In a reentrant checkpoint's `forward`: what it runs, and whether any input requires a gradient."""
    if "run_function" not in forward.f_code.co_varnames:
        return None
    variables = forward.f_locals
    return variables.get("run_function"), any(getattr(variables.get("ctx"), "needs_input_grad", [True]))


def wrap_recomputations(frame: FrameType | None, wrapper: Callable[..., object]) -> None:
    """Of the checkpoints without reentry that the frame runs in. The wrapper gets their function and its arguments."""
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint" and (steps := frame.f_locals.get("gen")):
            checkpoint = steps.gi_frame.f_locals["new_frame"]
            if not isinstance(checkpoint.recompute_fn, partial):
                checkpoint.recompute_fn = partial(wrapper, checkpoint.recompute_fn)
        frame = frame.f_back


def in_compiled_function() -> bool:
    """Is one running, if only between two graphs? It puts the dispatcher's state back as it returns."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (frame.f_code.co_name == "compile_wrapper" and _is_dynamos(frame)):
        frame = frame.f_back
    return frame is not None


def _is_dynamos(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"


# Each module call runs these two, the first around the second.
CALL_CODE: CodeType = nn.Module.__call__.__code__
INNER_CALL_CODE: CodeType = nn.Module._call_impl.__code__


def called_module(call: FrameType) -> tuple[nn.Module, tuple[object, ...], dict[str, object]]:
    """With its arguments. They go by position, as the names of torch's variables may change."""
    variables, names = call.f_locals, call.f_code.co_varnames
    return variables[names[0]], variables[names[1]], variables[names[2]]


def bound_forward(inner_call: FrameType) -> object:
    """Python binds it anew for each call. Without it, calls in a row from one place are taken for one."""
    return inner_call.f_locals.get("forward_call")


def engine() -> Callable[..., Any]:
    """What `backward` and `autograd.grad` go through, under any of their names."""
    return torch.autograd._engine_run_backward  # type: ignore[attr-defined]


def set_engine(function: Callable[..., Any]) -> None:
    torch.autograd._engine_run_backward = function  # type: ignore[attr-defined]


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


class WatchingMode(TorchDispatchMode):
    """A dispatch mode under which torch compiles as it would without one."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does the same, at no cost for each op


class PassiveMode(WatchingMode):
    @never_compiled
    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def mode_would_stop_compiling() -> bool:
    """Older torch runs compiled code eagerly under any mode. It lists each backend that `torch.compile` was given."""
    if hasattr(TorchDispatchMode, "ignore_compile_internals"):
        return False
    evaluation = sys.modules.get("torch._dynamo.eval_frame")
    return evaluation is not None and any(getattr(evaluation, "cached_backends", {0: "unknown"}).values())


@cache
def _mode_breaks_as_subclass() -> bool:
    modes = take_modes()
    try:
        with PassiveMode():  # type: ignore[no-untyped-call]
            torch.empty(0, device="cpu").as_subclass(nn.Parameter)
    except RuntimeError as error:
        let_through(error)
        return True
    finally:
        push_modes(modes)
    return False


def mode_would_break(model: Callable[[], nn.Module]) -> bool:
    """Older torch can't make a lazy module's buffers beside a mode."""
    return _mode_breaks_as_subclass() and any(isinstance(one, nn.UninitializedBuffer) for one in model().buffers())


def why_no_mode() -> str:
    """What older torch does not do beside a dispatch mode, if this process may need it."""
    if mode_would_stop_compiling():
        return "torch.compile"
    if _mode_breaks_as_subclass() and any(not kind.__module__.startswith("torch.") for kind in Tensor.__subclasses__()):
        return "tensor subclasses"
    return ""


count_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


def list_modes() -> list[Any]:
    return [torch._C._get_dispatch_stack_at(index) for index in range(count_modes())]


def take_modes() -> list[Any]:
    """Empty this thread's stack of dispatch modes. The lowest comes first."""
    return [torch._C._pop_torch_dispatch_stack(None) for _ in range(count_modes())][::-1]


def push_modes(modes: Iterable[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)


def modes_off() -> AbstractContextManager[None]:
    """For ops on plain tensors that no mode is to see."""
    guard: AbstractContextManager[None] = torch._C._DisableTorchDispatch()
    return guard


def is_dispatching() -> bool:
    """Is some op on its way through the dispatcher? Only then is there a snapshot to restore."""
    try:
        with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
            return True
    except RuntimeError as error:
        let_through(error)
        return False


is_multithreading: Callable[[], bool] = torch._C._is_multithreading_enabled
set_multithreading: Callable[[bool], None] = torch._C._set_multithreading_enabled


def op_name_of(function: Any) -> tuple[str, bool]:
    """The name of what a mode is given, such as `add_`, and whether it writes to its first argument."""
    if isinstance(function, str):
        return function, False
    arguments = getattr(getattr(function, "_schema", None), "arguments", None)
    alias = arguments[0].alias_info if arguments else None
    return str(function.__name__).partition(".")[0], bool(alias and alias.is_write)


def l2_norms(tensors: list[Tensor], dtype: torch.dtype | None) -> Sequence[Tensor]:
    """Of plain dense tensors, in a few kernels."""
    norms: Sequence[Tensor] = torch._foreach_norm(tensors, 2, dtype=dtype)
    return norms
