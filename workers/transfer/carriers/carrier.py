"""What a backend does, and what it is given to do it with."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from twinpool.proto.settings import TransferSettings
from twinpool.workers.transfer.side import Side
from twinpool.workers.transfer.wire import Wire


@dataclass(frozen=True)
class LinkEnd:
    wire: Wire
    side: Side
    is_sender: bool
    host: str
    settings: TransferSettings
    largest_piece_bytes: int

    @property
    def deadline_s(self) -> float:
        """Half of a transfer's, which leaves the other half for another backend."""
        return self.settings.timeout_s / 2


class Carrier(Protocol):
    """Tensors are flat bytes on the rank's device. After any error the link is closed for good."""

    async def connect(self) -> None: ...

    def reserve(self) -> int:
        """The receiver's slot for the next piece, which the sender is told."""
        return 0

    async def send(self, data: Tensor, slot: int) -> None: ...

    async def receive(self, num_bytes: int, slot: int) -> Tensor:
        """All of it is written on return, as seen from any CUDA stream."""
        ...

    def close(self) -> None:
        """It never blocks, and may come at any time."""
        ...
