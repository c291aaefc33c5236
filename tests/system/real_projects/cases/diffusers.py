"""Denoisers that predict the noise of a DDPM scheduler, and the autoencoder of latent diffusion."""

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel, UNet2DModel
from torch.nn import functional as F

from ..case import Case
from ..training import in_lightning

SIZES = {"sample_size": 8, "block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}


def unet():
    return UNet2DModel(
        down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("AttnUpBlock2D", "UpBlock2D"), **SIZES
    )


def conditional_unet():
    return UNet2DConditionModel(
        in_channels=3,
        out_channels=3,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        **SIZES,
    )


def autoencoder():
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **SIZES
    )


def denoising_loss(model, *conditions):
    images, noise, times = torch.randn(2, 3, 8, 8), torch.randn(2, 3, 8, 8), torch.randint(1000, (2,))
    noisy = DDPMScheduler().add_noise(images, noise, times)
    return F.mse_loss(model(noisy, times, *conditions).sample, noise)


def prompted_loss(model):
    return denoising_loss(model, torch.randn(2, 5, 8))


def autoencoder_loss(model):
    images = torch.randn(2, 3, 8, 8)
    posterior = model.encode(images).latent_dist
    reconstruction = F.mse_loss(model.decode(posterior.sample()).sample, images)
    kl = posterior.kl().mean()
    return reconstruction + 1e-3 * kl


CASES = [
    Case("UNet2DModel", in_lightning(unet, denoising_loss)),
    Case("UNet2DConditionModel", in_lightning(conditional_unet, prompted_loss)),
    Case("AutoencoderKL", in_lightning(autoencoder, autoencoder_loss)),
]
