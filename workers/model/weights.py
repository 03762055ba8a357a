"""The decoder's weights, fused and packed one matrix at a time as they are read."""

from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from twinpool.proto.model_shape import ModelShape
from twinpool.workers.kernels.interface import Pack
from twinpool.workers.model.checkpoint import TensorSource

Matrix = TypeVar("Matrix")

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    attention_norm: Tensor
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Weights(Generic[Matrix]):
    embedding: Matrix
    layers: tuple[Layer[Matrix], ...]
    final_norm: Tensor
    head: Matrix  # the very same object as `embedding` if they are tied


@dataclass(frozen=True)
class Loader(Generic[Matrix]):
    source: TensorSource
    shape: ModelShape
    pack: Pack[Matrix]
    device: torch.device
    dtype: torch.dtype

    def load(self) -> Weights[Matrix]:
        # The tables are the largest tensors, so their passing copies are made while there is room.
        embedding, head = self._tables()
        layers = tuple(self._layer(f"model.layers.{n}") for n in range(self.shape.num_layers))
        return Weights(embedding, layers, self._norm("model.norm"), head)

    def _tables(self) -> tuple[Matrix, Matrix]:
        """As in transformers, tied tables may be stored under either name, and are untied after
        all if the file holds two that differ."""
        names = [_EMBEDDING, _HEAD]
        if self.shape.tie_embeddings:
            names = [name for name in names if name in self.source] or [_EMBEDDING]
        tables = [self._read(name, self.shape.vocab_size, self.shape.hidden_size) for name in names]
        embedding = self.pack(tables[0])
        if len(tables) == 1 or (self.shape.tie_embeddings and torch.equal(*tables)):
            return embedding, embedding
        return embedding, self.pack(tables[1])

    def _layer(self, prefix: str) -> Layer[Matrix]:
        shape = self.shape
        hidden, inner = shape.hidden_size, shape.intermediate_size
        queries, keys = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
        attention = partial(self._fuse, f"{prefix}.self_attn", shape.attention_bias)
        mlp = partial(self._fuse, f"{prefix}.mlp", shape.mlp_bias)
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm"),
            qkv=attention({"q_proj": queries, "k_proj": keys, "v_proj": keys}, hidden),
            attention_out=attention({"o_proj": hidden}, queries),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm"),
            gate_up=mlp({"gate_proj": inner, "up_proj": inner}, hidden, gated=True),
            down=mlp({"down_proj": hidden}, inner),
        )

    def _fuse(
        self, prefix: str, has_bias: bool, widths: dict[str, int], depth: int, gated: bool = False
    ) -> Matrix:
        def joined(kind: str, *rest: int) -> Tensor:
            parts = [self._read(f"{prefix}.{name}.{kind}", n, *rest) for name, n in widths.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return self.pack(joined("weight", depth), joined("bias") if has_bias else None, gated)

    def _norm(self, prefix: str) -> Tensor:
        # A copy, as a view would keep the file mapped.
        return self._read(f"{prefix}.weight", self.shape.hidden_size).clone()

    def _read(self, name: str, *shape: int) -> Tensor:
        return self.source.read(name, *shape).to(self.device, self.dtype)
