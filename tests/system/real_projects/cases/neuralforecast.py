"""The package's own Lightning modules, which build their own Trainer."""

from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import DistributionLoss, MQLoss
from neuralforecast.models import LSTM, TFT, Autoformer, FEDformer, PatchTST, TiDE, TimesNet

from ..case import STEPS, Case, TrueWarning
from ..series import waves
from ..training import TRAINER_OPTIONS

# TimesNet pads a window that a period of its data does not divide, a true difference. All its periods divide 4 + 8.
SIZES = {"h": 4, "input_size": 8, "batch_size": 4, "windows_batch_size": 8, "max_steps": STEPS}


def trained(kind, **options):
    def train(callbacks, seed):
        model = kind(random_seed=seed, callbacks=callbacks, **SIZES, **TRAINER_OPTIONS, **options)
        forecast = NeuralForecast([model], freq=1)
        forecast.fit(waves()[["series", "time", "y"]], id_col="series", time_col="time")
        return forecast.models[0]

    return train


def case(name, kind, warnings=(), **options):
    return Case(name, trained(kind, **options), warnings, stored_seed="hparams.random_seed")


NO_CONTEXT = "With no static covariates the context is all zeros, and this layer has no bias."
TFT_WARNINGS = (
    TrueWarning("zero-gradient", ("temporal_encoder.history_vsn.joint_grn.lin_c",), NO_CONTEXT),
    TrueWarning("zero-gradient", ("temporal_fusion_decoder.enrichment_grn.lin_c",), NO_CONTEXT),
    TrueWarning(
        "zero-gradient",
        ("temporal_encoder.future_vsn.joint_grn",),
        "With no future covariates it weighs a single variable, and a softmax of one number is always 1.",
    ),
)

ONLY_QUERIES = "The Fourier block is given queries, keys and values, and uses only the queries."
FEDFORMER_WARNINGS = (
    TrueWarning(
        "no-gradient",
        ("encoder.attn_layers.0.attention.key_projection", "encoder.attn_layers.0.attention.value_projection"),
        ONLY_QUERIES,
    ),
    TrueWarning(
        "no-gradient",
        ("decoder.layers.0.self_attention.key_projection", "decoder.layers.0.self_attention.value_projection"),
        ONLY_QUERIES,
    ),
    TrueWarning(
        "no-gradient",
        ("decoder.layers.0.cross_attention.value_projection",),
        "The Fourier cross-attention uses the keys in place of the values.",
    ),
)

CASES = [
    case("PatchTST", PatchTST, hidden_size=8, linear_hidden_size=16, n_heads=2, patch_len=4, stride=4),
    case("Autoformer", Autoformer, hidden_size=8, n_head=2, conv_hidden_size=8, loss=MQLoss()),
    case("FEDformer", FEDformer, FEDFORMER_WARNINGS, hidden_size=8, conv_hidden_size=8, encoder_layers=1),
    case("TFT", TFT, TFT_WARNINGS, hidden_size=8, n_head=2),
    case("TiDE", TiDE, hidden_size=8),
    case("TimesNet", TimesNet, hidden_size=8, conv_hidden_size=8, top_k=2, num_kernels=2),
    case("LSTM-StudentT", LSTM, encoder_hidden_size=8, decoder_hidden_size=8, loss=DistributionLoss("StudentT")),
]
