"""Adapters on a frozen Llama."""

from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model

from lightning_graphviz import TransformersCallback

from ..case import Case
from ..training import in_lightning
from .transformers import in_own_trainer, llama, next_token_loss


def adapted(config, **options):
    return lambda: get_peft_model(llama(), config(task_type="CAUSAL_LM", **options))


CASES = [
    Case("LoRA", in_own_trainer(adapted(LoraConfig, r=2, lora_dropout=0.1)), callback=TransformersCallback),
    Case("DoRA", in_lightning(adapted(LoraConfig, r=2, use_dora=True), next_token_loss)),
    Case("IA3", in_lightning(adapted(IA3Config), next_token_loss)),
    Case("prompt-tuning", in_lightning(adapted(PromptTuningConfig, num_virtual_tokens=3), next_token_loss)),
]
