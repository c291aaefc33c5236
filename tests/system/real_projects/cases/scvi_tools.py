"""The package's own training plans and Trainer."""

import scvi
from scvi.model import SCANVI, SCVI, TOTALVI

from ..case import Case, TrueWarning

SIZES = {"n_latent": 4, "n_hidden": 16}


def trained(kind, columns, **options):
    def train(callbacks, seed):
        scvi.settings.seed = 0
        cells = scvi.data.synthetic_iid(batch_size=72, n_genes=20, n_proteins=6)
        scvi.settings.seed = seed
        kind.setup_anndata(cells, batch_key="batch", **columns)
        model = kind(cells, **SIZES)
        model.train(
            max_epochs=2, batch_size=16, accelerator="cpu", enable_progress_bar=False, callbacks=callbacks, **options
        )
        return model.module

    return train


SPARE_NETWORKS = TrueWarning(
    "no-gradient",
    ("module.l_encoder", "module.decoder.px_r_decoder"),
    "Both are always built. By default the library size is observed, and the dispersion is a parameter for each gene.",
)
DROPPED_LIBRARY_SIZE = TrueWarning(
    "no-gradient",
    ("module.encoder.l_gene_encoder", "module.encoder.l_gene_mean_encoder", "module.encoder.l_gene_var_encoder"),
    "The encoder always infers a library size, and by default the observed one is used in its place.",
)
DROPPED_ZERO_INFLATION = TrueWarning(
    "no-gradient",
    ("module.decoder.px_dropout_decoder_gene",),
    "The decoder always computes the logits of zero inflation, and the default likelihood has none.",
)

CASES = [
    Case("scVI", trained(SCVI, {}), warnings=(SPARE_NETWORKS,)),
    Case(
        "scANVI", trained(SCANVI, {"labels_key": "labels", "unlabeled_category": "label_0"}), warnings=(SPARE_NETWORKS,)
    ),
    Case(
        "totalVI",
        trained(TOTALVI, {"protein_expression_obsm_key": "protein_expression"}, adversarial_classifier=True),
        warnings=(DROPPED_LIBRARY_SIZE, DROPPED_ZERO_INFLATION),
    ),
]
