"""Lowering our primitives, and JAX's `shard_map`, as JAX functions."""

import functools
from typing import Any

import numpy as np
from jax._src import core, shard_map, sharding_impls
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir
from jax.extend.core import Primitive

from .rules import Rule


def define_lowering(primitive: Primitive, fn: Rule) -> None:
    """Lower `primitive` as the JAX function `fn(*args, **params)`."""
    mlir.register_lowering(primitive, mlir.lower_fun(fn), cacheable=False)


def define_chained_lowering(primitive: Primitive, fn: Rule) -> None:
    """The same, but `fn` takes and returns a boolean first, which it gets from its last use.

    XLA orders only what depends on each other. The chain starts anew, at True, in each body.
    """
    boolean = core.ShapedArray((), np.bool_)

    def lower(ctx: Any, *args: Any, **params: Any) -> Any:
        known, key = ctx.module_context.cached_primitive_lowerings, ir.InsertionPoint.current.block
        last = known[key] if key in known else mlir.ir_constant(np.True_)
        wider = ctx.replace(avals_in=[boolean, *ctx.avals_in], avals_out=[boolean, *ctx.avals_out])
        known[key], *results = mlir.lower_fun(fn)(wider, last, *args, **params)
        return results

    mlir.register_lowering(primitive, lower, cacheable=False)


def define_targeted_lowering(primitive: Primitive, fn: Rule) -> None:
    """The same, with a first argument that says whether the program is for a single CPU device."""

    def lower(ctx: Any, *args: Any, **params: Any) -> Any:
        module = ctx.module_context
        one_cpu = (
            tuple(module.platforms) == ("cpu",)
            and getattr(module.axis_context, "num_devices", 0) == 1
        )
        return mlir.lower_fun(functools.partial(fn, one_cpu))(ctx, *args, **params)

    mlir.register_lowering(primitive, lower)


def wrap_shard_map_lowering(replacement: Rule) -> None:
    """Let `replacement(avals, params)` offer a JAX function to lower instead, or `None`."""
    primitive = shard_map.shard_map_p
    entry = mlir._lowerings[primitive]

    def lower(ctx: Any, *args: Any, **params: Any) -> Any:
        fn = replacement(ctx.avals_in, params)
        return entry.rule(ctx, *args, **params) if fn is None else mlir.lower_fun(fn)(ctx, *args)

    mlir.register_lowering(primitive, lower)


_replicated_p = Primitive("tracefilter_replicated")
_replicated_p.def_impl(lambda x: x)
_replicated_p.def_abstract_eval(lambda x: x)


def replicated(x: Any) -> Any:
    """`x`, whole on every device of the program, whatever its mesh."""
    return _replicated_p.bind(x)


def _lower_replicated(ctx: Any, x: Any) -> list[Any]:
    if getattr(ctx.module_context.axis_context, "num_devices", 1) == 1:
        return [x]
    [aval] = ctx.avals_in
    whole = (sharding_impls.SdyDim(axes=(), is_open=False),) * aval.ndim
    sharding = sharding_impls.SdyArray(mesh_shape=(), dim_shardings=whole)
    return [mlir.wrap_with_sharding_op(ctx, x, aval, sharding)]


mlir.register_lowering(_replicated_p, _lower_replicated)
