"""The decoder's operations on a GPU: torch's own, with attention in Triton."""

import torch
from torch import Tensor

from twinpool.proto.model_shape import ModelShape
from twinpool.workers.kernels.batch import Batch
from twinpool.workers.kernels.cuda.attention import Tiling, attend
from twinpool.workers.kernels.reference import SlotCache, TorchOps


class CudaOps(TorchOps):
    def __init__(self, shape: ModelShape, cache: SlotCache, rope: Tensor, batch: Batch) -> None:
        super().__init__(shape, cache, rope, batch)
        self._tiling = Tiling(shape, is_decode=len(batch.token_ids) == len(batch.chunks))
        tiles = batch.tiles(self._tiling.tokens_per_tile)
        self._tiles = torch.from_numpy(tiles).to(cache.kv.device)

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        kv = self._cache.kv.select(0, layer)
        return attend(queries, kv, self._tiles, self._pages, self._tiling)
