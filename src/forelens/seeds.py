"""Random streams and digests that depend on their key alone, in every process."""

import hashlib
import json

import numpy as np


def digest(*key: object) -> str:
    """Sixteen hex digits that identify `key`, whose parts are JSON values."""
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:16]


def seed_for(*key: object) -> int:
    return int(digest(*key), 16) >> 1


def stream(*key: object) -> np.random.Generator:
    return np.random.default_rng(seed_for(*key))
