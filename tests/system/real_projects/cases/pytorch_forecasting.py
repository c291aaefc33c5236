"""The package's own Lightning modules, data sets and loaders."""

from pytorch_forecasting import DeepAR, NBeats, NHiTS, TemporalFusionTransformer, TimeSeriesDataSet

from ..case import Case
from ..series import waves
from ..training import fit

COVARIATES = {"static_categoricals": ["series"], "time_varying_known_reals": ["season"]}


def trained(kind, columns, **options):
    def train(callbacks, _seed):
        data = TimeSeriesDataSet(
            waves(),
            time_idx="time",
            target="y",
            group_ids=["series"],
            max_encoder_length=8,
            max_prediction_length=4,
            time_varying_unknown_reals=["y"],
            **columns,
        )
        return fit(kind.from_dataset(data, **options), data.to_dataloader(batch_size=8), callbacks)

    return train


CASES = [
    Case("TemporalFusionTransformer", trained(TemporalFusionTransformer, COVARIATES, hidden_size=8)),
    Case("DeepAR", trained(DeepAR, COVARIATES, hidden_size=8)),
    Case("N-BEATS", trained(NBeats, {}, widths=[8, 16])),
    Case("N-HiTS", trained(NHiTS, COVARIATES, hidden_size=8)),
]
