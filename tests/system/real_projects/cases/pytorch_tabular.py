"""The package's own Lightning modules, trained by its `TabularModel`."""

import numpy as np
import pandas as pd
from pytorch_tabular import TabularModel, models
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig

from ..case import STEPS, Case, TrueWarning

BATCH_SIZE = 16


def table(rows):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame(draw.normal(size=(rows, 3)), columns=["a", "b", "c"])
    frame["colour"], frame["shape"] = draw.choice(list("rgb"), rows), draw.choice(list("ox"), rows)
    frame["regression"], frame["classification"] = frame.a * frame.b, (frame.a > frame.c).astype(int)
    return frame


def trained(config, task, **options):
    def train(callbacks, seed):
        data = DataConfig(target=[task], continuous_cols=["a", "b", "c"], categorical_cols=["colour", "shape"])
        trainer = TrainerConfig(
            batch_size=BATCH_SIZE,
            max_epochs=1,
            accelerator="cpu",
            progress_bar="none",
            checkpoints=None,
            early_stopping=None,
            load_best=False,
            trainer_kwargs={"enable_model_summary": False},
        )
        model = TabularModel(
            data_config=data,
            model_config=config(task=task, **options),
            optimizer_config=OptimizerConfig(),
            trainer_config=trainer,
            verbose=False,
        )
        model.fit(table(STEPS * BATCH_SIZE), validation=table(BATCH_SIZE), callbacks=callbacks, seed=seed)
        return model.model

    return train


SPARE_NORM = TrueWarning(
    "no-gradient",
    ("_backbone.normalizing_batch_norm",),
    "The backbone builds a batch norm and never calls it; the embedding layer has its own.",
)

CASES = [
    Case("CategoryEmbedding", trained(models.CategoryEmbeddingModelConfig, "classification", layers="16-8")),
    Case(
        "FT-Transformer",
        trained(models.FTTransformerConfig, "regression", input_embed_dim=8, num_heads=2, num_attn_blocks=2),
        warnings=(SPARE_NORM,),
    ),
    Case("GANDALF", trained(models.GANDALFConfig, "classification", gflu_stages=2)),
    Case("NODE", trained(models.NodeConfig, "regression", num_trees=8, depth=3)),
]
