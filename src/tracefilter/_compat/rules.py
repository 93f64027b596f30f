"""Helpers for the rules by which vmap and grad transform our primitives."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import batching

from . import private
from .types import AnyJaxpr, Axis, Batched, Dims, Rule, Values

_batch_jaxpr = private.find("jax._src.interpreters.batching:batch_jaxpr2")


def define_batching(primitive: Primitive, rule: Rule) -> None:
    """`rule(axis, args, dims, **params)` is called only if an operand is batched."""

    def batcher(axis: Axis, args: Values, dims: Dims, **params: object) -> object:
        if all(dim is None for dim in dims):
            results = primitive.bind(*args, **params)
            return results, [None] * len(results)
        return rule(axis, args, dims, **params)

    batching.fancy_primitive_batchers[primitive] = batcher


def call_batched(jaxpr: AnyJaxpr, axis: Axis, args: Sequence[Array], dims: Dims) -> Batched:
    """From inside a batching rule, apply `jaxpr` to batched operands."""
    batched, out_dims = _batch_jaxpr(jaxpr, axis, tuple(dims))
    return jaxpr_as_fun(batched)(*args), out_dims


def broadcast_batch_axis(axis: Axis, args: Values, dims: Dims) -> Values:
    """Each operand with the batch axis first. One that has none is copied for each row."""
    return [
        batching.bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
        for x, dim in zip(args, dims, strict=True)
    ]


def add_batch_axis(args: Values, dims: Dims) -> Values:
    """Each operand with the batch axis first. For one that has none, it is of size 1."""
    pairs = zip(args, dims, strict=True)
    return [jnp.expand_dims(x, 0) if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
