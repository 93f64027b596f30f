"""Summaries computed with NumPy, which is safe inside a callback."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .leaf import LeafSummary


def widen(array: NDArray[Any]) -> NDArray[Any]:
    """`array` in one of NumPy's own dtypes, which bfloat16, float8 and int4 are not."""
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)


def summarize_array(array: NDArray[Any], path: str = "", device: str | None = None) -> LeafSummary:
    flat = widen(array).ravel()
    with np.errstate(all="ignore"):
        nan = int(np.isnan(flat).sum())
        finite = flat[np.isfinite(flat)]
        neginf = 0 if flat.dtype.kind == "c" else int(np.isneginf(flat).sum())
        counts = (nan, flat.size - finite.size - nan - neginf, neginf)
        if not finite.size:
            return LeafSummary(path, array.shape, array.dtype.name, device, *counts)
        if finite.dtype.kind == "c":
            finite = np.abs(finite.astype(np.complex128))
        low, high = finite.min().item(), finite.max().item()
        scale = 2.0 ** (np.frexp(float(max(-low, high)))[1] - 1)
        scaled = finite.astype(np.float64) / scale
        moments = (float(scaled.mean() * scale), float(scaled.std() * scale))
    return LeafSummary(path, array.shape, array.dtype.name, device, *counts, low, high, *moments)
