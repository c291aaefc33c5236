"""A small GPT-2 on random tokens, under the Transformers Trainer. It needs `pip install 'transformers[torch]'`."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from lightning_graphviz import TransformersCallback

config = GPT2Config(n_layer=4, n_embd=32, n_head=2, vocab_size=100, bos_token_id=0, eos_token_id=0)
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(100, (64, 16))]
arguments = TrainingArguments("runs/transformers", num_train_epochs=1, save_strategy="no", report_to=["tensorboard"])

Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=[TransformersCallback()]).train()
print("Open loss.svg in the folder named above, or run: tensorboard --logdir runs")
