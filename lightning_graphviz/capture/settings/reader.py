"""Reads all the settings of a training run."""

from msgspec.structs import replace

from ...values.settings import OptimizerSettings, Settings
from ..events import Training
from ..inventory import Inventory
from ..optimizers import optimizer_names
from .modules import read_model
from .optimizers import OptimizerReader
from .plain import entries


class SettingsReader:
    """One for each run."""

    def __init__(self) -> None:
        self._optimizers = OptimizerReader()

    def read(self, training: Training, inventory: Inventory) -> Settings:
        options = training.options()
        trainer = entries(options.items(), len(options), public_keys=True)
        return replace(read_model(inventory), optimizers=self.of_optimizers(training), trainer=trainer)

    def of_optimizers(self, training: Training) -> tuple[OptimizerSettings, ...] | None:
        """A strategy's own optimizer may show no groups."""
        optimizers = training.optimizers
        if optimizers is None or not all(hasattr(optimizer, "param_groups") for optimizer in optimizers):
            return None
        schedulers, names = training.schedulers(), optimizer_names(optimizers)
        return tuple(self._optimizers.read(name, optimizer, schedulers) for name, optimizer in zip(names, optimizers))
