"""One file for each package, with a list of its cases."""

from . import (
    diffusers,
    neuralforecast,
    peft,
    pytorch_forecasting,
    pytorch_tabular,
    scvi_tools,
    torch_geometric,
    transformers,
    vector_quantize_pytorch,
    x_transformers,
)

PACKAGES = {
    "pytorch-forecasting": pytorch_forecasting.CASES,
    "neuralforecast": neuralforecast.CASES,
    "pytorch-tabular": pytorch_tabular.CASES,
    "scvi-tools": scvi_tools.CASES,
    "transformers": transformers.CASES,
    "peft": peft.CASES,
    "diffusers": diffusers.CASES,
    "vector-quantize-pytorch": vector_quantize_pytorch.CASES,
    "torch-geometric": torch_geometric.CASES,
    "x-transformers": x_transformers.CASES,
}
