"""Models built from small configs, with the losses that they compute themselves."""

import torch
import transformers as hf

from lightning_graphviz import TransformersCallback

from ..case import STEPS, Case
from ..training import in_lightning

LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**LAYERS, "vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 1}
VISION = {**LAYERS, "image_size": 16, "patch_size": 8}


def tokens(rows=4, length=8):
    return torch.randint(3, 50, (rows, length))


def images():
    return torch.randn(4, 3, 16, 16)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))


def mixtral():
    return hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4, output_router_logits=True))


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**TEXT))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes))


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(**VISION, num_labels=3))


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2], num_labels=3)
    return hf.ResNetForImageClassification(config)


def clip():
    return hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=8))


def whisper():
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(vocab_size=50, d_model=16, num_mel_bins=8, max_source_positions=10, **halves, **ids)
    return hf.WhisperForConditionalGeneration(config)


def wav2vec2_config():
    front = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embedding_groups": 2}
    quantizer = {"num_codevectors_per_group": 8, "codevector_dim": 8, "proj_codevector_dim": 8}
    # LayerDrop gives each seed a graph that truly differs.
    return hf.Wav2Vec2Config(**TEXT, **front, **quantizer, num_conv_pos_embeddings=8, layerdrop=0.0)


def wav2vec2_for_ctc():
    return hf.Wav2Vec2ForCTC(wav2vec2_config())


def wav2vec2_for_pretraining():
    return hf.Wav2Vec2ForPreTraining(wav2vec2_config())


def next_token_loss(model):
    text = tokens()
    return model(input_ids=text, labels=text).loss


def masked_token_loss(model):
    text = tokens()
    masked = torch.rand(text.shape) < 0.4
    return model(input_ids=text.masked_fill(masked, 1), labels=text.masked_fill(~masked, -100)).loss


def translation_loss(model):
    return model(input_ids=tokens(), labels=tokens(length=6)).loss


def image_class_loss(model):
    return model(pixel_values=images(), labels=torch.randint(3, (4,))).loss


def contrastive_loss(model):
    return model(input_ids=tokens(), pixel_values=images(), return_loss=True).loss


def transcript_loss(model):
    return model(input_features=torch.randn(4, 8, 20), labels=tokens()).loss


def ctc_loss(model):
    return model(input_values=torch.randn(4, 400), labels=tokens()).loss


def masked_speech_loss(model):
    rows, frames = 4, 49  # of 400 samples
    masked, negatives = torch.rand(rows, frames) < 0.5, torch.randint(rows * frames, (rows, frames, 3))
    return model(torch.randn(rows, 400), mask_time_indices=masked, sampled_negative_indices=negatives).loss


def in_own_trainer(build):
    def train(callbacks, seed):
        model = build()
        arguments = hf.TrainingArguments(
            "output",
            max_steps=STEPS,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            warmup_steps=2,
            seed=seed,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        rows = [{"input_ids": text, "labels": text} for text in tokens(rows=64)]
        hf.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks).train()
        return model

    return train


CASES = [
    Case("Llama", in_own_trainer(llama), callback=TransformersCallback),
    Case("Mixtral", in_lightning(mixtral, next_token_loss)),
    Case("BERT", in_lightning(bert, masked_token_loss)),
    Case("T5", in_lightning(t5, translation_loss)),
    Case("ViT", in_lightning(vit, image_class_loss)),
    Case("ResNet", in_lightning(resnet, image_class_loss)),
    Case("CLIP", in_lightning(clip, contrastive_loss)),
    Case("Whisper", in_lightning(whisper, transcript_loss)),
    Case("Wav2Vec2-CTC", in_lightning(wav2vec2_for_ctc, ctc_loss)),
    Case("Wav2Vec2-pretraining", in_lightning(wav2vec2_for_pretraining, masked_speech_loss)),
]
