"""Defining primitives and effects, and wrapping JAX's own rules."""

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import callback, core, debugging, effects, shard_map, sharding_impls
from jax._src.interpreters import batching, mlir, partial_eval
from jax._src.lib.mlir import ir
from jax.extend.core import Effect, Primitive

from .jaxprs import AnyJaxpr

Rule = Callable[..., Any]


@dataclass(frozen=True)
class _Ours(Effect):
    name: str


def lasting_effect(name: str) -> Effect:
    """An unordered effect that every transformation allows and none drops."""
    for registry in (
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.remat_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.partial_eval_kept_effects,  # Without it, the effect is lost under grad of scan.
    ):
        registry.add_type(_Ours)
    return _Ours(name)


def is_observable(effect: Effect) -> bool:
    """Whether running a program twice would show this effect twice."""
    return not isinstance(effect, core.NamedAxisEffect | core.InternalMutableArrayEffect)


def has_hidden_state(effect: Effect) -> bool:
    """Whether this is an effect other than a check, a print, a callback or a collective."""
    known = (core.NamedAxisEffect, callback.IOEffect, callback.OrderedIOEffect)
    return not isinstance(
        effect, (*known, debugging.DebugEffect, debugging.OrderedDebugEffect, _Ours)
    )


def collective_axes(jaxpr_effects: Any) -> frozenset[Any]:
    """The named axes along which an equation with these effects communicates."""
    return frozenset(e.name for e in jaxpr_effects if isinstance(e, core.NamedAxisEffect))


def define_batching(primitive: Primitive, rule: Rule) -> None:
    """`rule(axis, args, dims, **params)` is called only if an operand is batched."""

    def batcher(axis: Any, args: Any, dims: Any, **params: Any) -> Any:
        if all(dim is None for dim in dims):
            results = primitive.bind(*args, **params)
            return results, [None] * len(results)
        return rule(axis, args, dims, **params)

    batching.fancy_primitive_batchers[primitive] = batcher


class _ReadOnce(list[Any]):
    def __iter__(self) -> Iterator[Any]:
        items = self[:]
        self.clear()
        return iter(items)


def define_partial_eval(primitive: Primitive) -> None:
    """JAX's default rule, less a false report from `jax.checking_leaks` under grad of scan.

    The trace keeps the operands of each effect even after it has built its jaxpr from them.
    """

    def rule(trace: Any, *tracers: Any, **params: Any) -> Any:
        if jax.config.jax_check_tracer_leaks:
            trace.effect_handles = _ReadOnce(trace.effect_handles)
        return trace.default_process_primitive(primitive, tracers, params)

    partial_eval.custom_partial_eval_rules[primitive] = rule


def wrap_batching(primitive: Primitive, wrapper: Rule) -> None:
    """Batch with `wrapper(jax_rule, axis, args, dims, **params)`."""
    rules = batching.fancy_primitive_batchers
    rules[primitive] = functools.partial(wrapper, rules[primitive])


def call_batched(
    jaxpr: AnyJaxpr, axis: Any, args: Sequence[Any], dims: Sequence[int | None]
) -> tuple[list[Any], list[int | None]]:
    """From inside a batching rule, apply `jaxpr` to batched operands."""
    batched, out_dims = batching.batch_jaxpr2(jaxpr, axis, tuple(dims))
    return core.jaxpr_as_fun(batched)(*args), list(out_dims)


def batch_in_front(x: Any, dim: int | None, axis: Any) -> Any:
    """`x` with its batch axis first, broadcast if it has none."""
    return batching.bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)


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


def bind_shard_map(params: dict[str, Any], *args: Any) -> list[Any]:
    primitive = shard_map.shard_map_p
    return list(primitive.bind(*args, **primitive.get_bind_params(params)))


def with_sharding(x: Any, sharding: Any) -> Any:
    """`x` under one of the `in_shardings` or `out_shardings` of a jit equation."""
    if isinstance(sharding, sharding_impls.UnspecifiedValue):
        return x
    return jax.jit(lambda x: x, out_shardings=sharding)(x)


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

_unpack_int32 = struct.Struct("i").unpack
_current_trace, _eval_trace = core.trace_state_strong_ref, core.eval_trace


def read_flag(x: Any) -> int:
    """The value of a replicated int32, once it is ready. `int(x)` takes ten times as long."""
    try:
        return _unpack_int32(x)[0]  # type: ignore[no-any-return]
    except (BufferError, TypeError, ValueError):  # It is not in the memory of one CPU device.
        pass
    return int(x)


def outside_any_trace() -> bool:
    return _current_trace.value is _eval_trace
