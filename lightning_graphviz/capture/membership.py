"""Adds to a capture which optimizer holds what. A loop that names no optimizer shows each only as it steps."""

from collections.abc import Mapping, Sequence, Set

from msgspec.structs import replace
from torch import Tensor

from ..values.base import Shape
from ..values.graph import Capture, Graph, Model
from ..values.measurements import ForeignParameters, Observed
from .copies import find_copies, find_twins
from .events import Training
from .inventory import Inventory, shape_of
from .norms import sample
from .optimizers import optimizer_names, optimizers_by_tensor, parameters_of
from .settings.reader import SettingsReader


class Membership:
    def __init__(
        self, inventory: Inventory, leaves: Sequence[Mapping[int, Tensor]], reached: Set[str], settings: SettingsReader
    ) -> None:
        """`leaves` has, for each graph and by node, those that the model does not own."""
        self._tensors, self._leaves, self._reached, self._settings = inventory.named(), leaves, reached, settings
        self.optimizers: list[int] = []  # their ids
        self._foreign: list[dict[int, Shape | None]] = []  # for each, by id, what neither the model nor a loss has

    def let_go(self) -> None:
        """Of the tensors, once no further optimizer is awaited."""
        self._tensors, self._leaves = {}, []

    def apply(self, capture: Capture, training: Training) -> Capture:
        optimizers = () if training.hidden_because else training.optimizers or ()
        held_by = optimizers_by_tensor(optimizers)
        known = {id(leaf) for leaves in self._leaves for leaf in leaves.values()} | set(map(id, self._tensors.values()))
        self.optimizers = [id(optimizer) for optimizer in optimizers]
        self._foreign = [{id(p): shape_of(p) for p in parameters_of(one) if id(p) not in known} for one in optimizers]

        parameters = tuple(
            replace(parameter, optimizers=held_by.get(id(self._tensors.get(parameter.name)), ()))
            for parameter in capture.model.parameters
        )
        names = None if training.optimizers is None or training.hidden_because else optimizer_names(optimizers)
        settings = capture.model.settings
        if settings and len(settings.optimizers or ()) != len(training.optimizers or ()):
            settings = replace(settings, optimizers=self._settings.of_optimizers(training))
        model = replace(capture.model, parameters=parameters, optimizers=names, settings=settings)

        borrowed = len(capture.graphs) - len(self._leaves)  # a capture that began in mid-batch has those first
        leaves = [*[dict[int, Tensor]()] * borrowed, *self._leaves]
        graphs = tuple(_with_model(graph, model, own, held_by.keys()) for graph, own in zip(capture.graphs, leaves))
        observed = self._with_likenesses(capture.observed or Observed(), model)
        return replace(capture, graphs=graphs, model=model, observed=observed)

    def foreign(self, trained: Set[int]) -> tuple[ForeignParameters, ...]:
        """`trained` has the ids of the tensors that have had a gradient since."""
        shapes = (tuple(shape for key, shape in held.items() if key not in trained) for held in self._foreign)
        return tuple(ForeignParameters(index, left) for index, left in enumerate(shapes) if left)

    def _with_likenesses(self, observed: Observed, model: Model) -> Observed:
        def values(name: str) -> list[float]:
            return sample(self._tensors[name])

        trainable = [p for p in model.parameters if p.trainable and p.name in self._tensors]
        optimized = {p.name: p.shape for p in trainable if p.optimizers and p.name in self._reached}
        trained = optimized.keys() if model.optimizers else self._reached
        copies = find_copies({p.name: p.shape for p in trainable}, trained, values)
        columns = replace(observed.parameters, copies=tuple(sorted(copies)), twins=find_twins(optimized, values))
        return replace(observed, parameters=columns)


def _with_model(graph: Graph, model: Model, leaves: Mapping[int, Tensor], held: Set[int]) -> Graph:
    optimized = tuple(index for index, leaf in leaves.items() if id(leaf) in held)
    return replace(graph, model=model, measured=graph.measured and replace(graph.measured, optimized_leaves=optimized))
