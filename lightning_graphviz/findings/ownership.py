"""Parameters that the model, the optimizers and the graph do not agree on."""

from collections import Counter
from collections.abc import Iterator

from .. import paths
from ..graph import LEAF_KINDS, Capture
from ..inference import weights
from ..text import listing, plural, shape_text
from .evidence import Evidence, Suspicion, suspect
from .wording import module_of, modules_of, op_text


def optimizers(capture: Capture, evidence: Evidence) -> Iterator[Suspicion]:
    """`stale-optimizer` and `not-optimized`. The first is a cause of the second, so it takes its parameters."""
    model = capture.model
    if not evidence.visible or not model.optimizers:
        return
    loose = [p for p in model.parameters if p.trainable and p.gradient is not None and not p.optimizers]
    for index, shapes in evidence.strays.items():
        # A replaced layer mostly keeps its shapes, or at least their ranks.
        wanted = Counter(shapes)
        heirs = [p for p in loose if p.shape in wanted]
        if Counter(p.shape for p in heirs) != wanted:
            ranks = {len(shape or ()) for shape in shapes}
            heirs = [p for p in loose if len(p.shape or ()) in ranks]
        loose = [p for p in loose if p not in heirs]
        modules = modules_of(model, [p.name for p in heirs])
        message = f"{model.optimizers[index]} holds {plural(len(shapes), 'parameter')} that the model does not have"
        if modules:
            message += (
                f", while {paths.summary(modules)} is in no optimizer: it was replaced after the optimizer was made"
            )
        message += ". Make the optimizer after the last change to the model."
        yield suspect("stale-optimizer", modules, message, note=not modules)
    if names := [p.name for p in loose if p.name not in evidence.updated | evidence.copies]:
        modules = modules_of(model, names)
        message = (
            f"{paths.summary(modules)} gets a gradient but is in no optimizer, so it never changes. "
            "Give its parameters to an optimizer, or freeze it with requires_grad_(False)."
        )
        yield suspect("not-optimized", modules, message, batches=1)


def unregistered(capture: Capture, evidence: Evidence) -> Iterator[Suspicion]:
    """`unregistered-parameter`: one for each module that uses any."""
    if not evidence.visible:
        return
    found: dict[tuple[tuple[str, ...], bool], list[tuple[str, int, str, str]]] = {}
    for graph in capture.graphs:
        strangers = {
            index
            for index, node in enumerate(graph.nodes)
            if node.kind in LEAF_KINDS and not node.name
            if node.kind == "parameter" or (graph.name, index) in evidence.optimized_leaves
        }
        leaf_of = weights(graph) if strangers else {}
        for index, node in enumerate(graph.nodes if strangers else ()):
            for leaf in [leaf_of[s] for s in node.inputs if s in leaf_of and index not in leaf_of]:
                if leaf in strangers:
                    strangers.remove(leaf)
                    key = tuple(map(paths.pattern, module_of(graph, index))), graph.nodes[leaf].kind == "leaf"
                    found.setdefault(key, []).append(
                        (graph.name, index, shape_text(graph.nodes[leaf].shape), op_text(graph, index))
                    )
    for (_, plain_tensors), uses in found.items():
        modules = list(dict.fromkeys(path for name, at, _, _ in uses for path in module_of(capture.graph(name), at)))
        message = (
            f"The loss trains {plural(len(uses), 'tensor' if plain_tensors else 'parameter')} of shape "
            f"{listing(use[2] for use in uses)}, used by {listing(use[3] for use in uses)}, "
            "that the model does not own and a checkpoint will not hold. "
            "Make layers in __init__, and keep them in nn.ModuleList or nn.ModuleDict."
        )
        places = tuple(dict.fromkeys((name, at) for name, at, _, _ in uses))
        yield suspect("unregistered-parameter", modules, message, note=plain_tensors, places=places)
