"""Array operations that the metrics share."""

from typing import Any

import numpy as np
from scipy import sparse


def ratio(numerator: Any, denominator: Any, empty: float = np.nan) -> np.ndarray:
    """The quotient, and `empty` where there is nothing to divide by."""
    result = np.full(np.broadcast(numerator, denominator).shape, empty, float)
    return np.divide(numerator, denominator, out=result, where=np.greater(denominator, 0))


def paired_keys(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
    """One int64 for each pair of non-negative int32s, which sorts as the pairs do."""
    return major.astype(np.int64) << 32 | minor


def find(sorted_keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The index of each wanted key, or -1 if it is absent."""
    if not len(sorted_keys):
        return np.full(wanted.shape, -1)
    index = np.searchsorted(sorted_keys, wanted).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[index] == wanted, index, -1)


def weighted_sums(
    rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array:
    """The matrix M for which `(M @ table)[row]` sums `weight * table[column]`."""
    return sparse.csr_array((weights, (rows, columns)), shape=shape)
