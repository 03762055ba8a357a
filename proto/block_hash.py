"""Chained block hashes: a block's hash stands for every token up to its end, and the salt."""

from collections.abc import Sequence
from hashlib import blake2b
from struct import pack

BlockHash = bytes
_DIGEST_BYTES = 16  # a collision would serve one user's KV to another, so the hash is cryptographic


def root_hash(cache_salt: str) -> BlockHash:
    """The parent of a sequence's first block."""
    return blake2b(cache_salt.encode(), digest_size=_DIGEST_BYTES, person=b"salt").digest()


def block_hash(parent: BlockHash, token_ids: Sequence[int]) -> BlockHash:
    packed = pack(f"<{len(token_ids)}I", *token_ids)
    return blake2b(parent + packed, digest_size=_DIGEST_BYTES).digest()
