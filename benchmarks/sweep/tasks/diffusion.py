"""One of Diffusers' networks: an autoencoder once, or a denoiser in a short loop."""

import os

import diffusers
import torch

ARCHITECTURE = os.environ["ARCHITECTURE"]
SMALL = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
CODER = SMALL | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
UNET = SMALL | {"in_channels": 3, "out_channels": 3, "attention_head_dim": 4}
CONFIGS = {
    "AutoencoderKL": CODER,
    "VQModel": CODER,
    "AutoencoderTiny": {"encoder_block_out_channels": (8,) * 4, "decoder_block_out_channels": (8,) * 4},
    "UNet2DModel": UNET
    | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
    "UNet2DConditionModel": UNET
    | {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "cross_attention_dim": 16,
    },
    "DiTTransformer2DModel": {"num_attention_heads": 2, "in_channels": 3, "num_layers": 2, "sample_size": 16},
}


def load_model():
    return getattr(diffusers, ARCHITECTURE)(**CONFIGS[ARCHITECTURE]).eval()


def run(model, x):
    if "2D" not in ARCHITECTURE:
        return model(x).sample
    conditions = {
        "UNet2DConditionModel": {"encoder_hidden_states": x.flatten(1, 2)},
        "DiTTransformer2DModel": {"class_labels": torch.zeros_like(x[:, 0, 0, 0], dtype=torch.long)},
    }.get(ARCHITECTURE, {})
    for step in (900, 500, 100):
        x = x - 0.1 * model(x, timestep=torch.full((x.shape[0],), step), **conditions).sample
    return x


def sample_inputs():
    return [torch.randn(rows, 3, 16, 16) for rows in (1, 2)]
