"""The check primitive, and how it behaves under each transformation."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad

from .._jax.callback import CHECK_EFFECT
from .._jax.rules import define_batching, define_partial_eval
from .check import Check, Operands

# It has results only if the check is droppable: its leaves, on which the caller then depends.
check_p = Primitive("tracefilter_check")
check_p.multiple_results = True


def operands_of(check: Check, args: Sequence[Any]) -> Operands:
    operands: Operands = jax.tree.unflatten(check.operands, args)
    return operands


def results_of(check: Check, args: Sequence[Any]) -> list[Any]:
    return list(args[1 : 1 + len(check.paths)]) if check.droppable else []


def add_batch_axis(args: Sequence[Array], dims: Sequence[int | None]) -> list[Array]:
    """Each operand with the batch axis first. One that has none is not copied for each row."""
    pairs = zip(args, dims, strict=True)
    return [jnp.expand_dims(x, 0) if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]


def _abstract(*avals: Any, check: Check) -> tuple[list[Any], set[Any]]:
    return results_of(check, avals), set() if check.droppable else {CHECK_EFFECT}


def _batch(axis: Any, args: Any, dims: Any, *, check: Check) -> tuple[list[Any], list[Any]]:
    if axis.size == 0:
        return results_of(check, args), results_of(check, dims)
    results = check_p.bind(*add_batch_axis(args, dims), check=check)
    pairs = list(zip(results, results_of(check, dims), strict=True))
    return [x[0] if d is None else x for x, d in pairs], [d if d is None else 0 for _, d in pairs]


def _jvp(primals: Any, tangents: Any, *, check: Check) -> tuple[list[Any], list[Any]]:
    return check_p.bind(*primals, check=check), results_of(check, tangents)


def _transpose(cotangents: Any, *args: Any, check: Check) -> list[Any]:
    # It checked tangents, which reverse mode never computes.
    padded = [None, *cotangents, *[None] * (len(args) - len(cotangents) - 1)]
    return [ct if ad.is_undefined_primal(x) else None for ct, x in zip(padded, args, strict=True)]


check_p.def_effectful_abstract_eval(_abstract)
define_batching(check_p, _batch)
define_partial_eval(check_p)
ad.primitive_jvps[check_p] = _jvp
ad.primitive_transposes[check_p] = _transpose
