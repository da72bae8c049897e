"""Seeds derived by name, so that no draw depends on how many came before it."""

import hashlib


def derive(*parts: object) -> int:
    """A 63-bit seed that depends only on `parts`, in any process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
