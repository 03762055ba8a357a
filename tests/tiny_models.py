"""Small random checkpoints, written by transformers so that they are laid out as real ones are."""

from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

TINY_LLAMA = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def save_tiny_llama(folder, *, dtype=torch.bfloat16, max_shard_size="1GB", **config_overrides):
    """The same arguments always give the same weights."""
    model = LlamaForCausalLM(LlamaConfig(**TINY_LLAMA | config_overrides))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("norm.weight"):
            parameter.data = 1 + 0.2 * noise
        elif name.endswith("bias"):
            parameter.data = 0.3 * noise
        else:
            # Far above the usual initial scale, at which attention is flat and context is ignored.
            parameter.data = 1.5 * noise / parameter.shape[1] ** 0.5
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return Path(folder)
