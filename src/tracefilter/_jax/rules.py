"""Rules for batching and partial evaluation: defining ours, and wrapping JAX's."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import core
from jax._src.interpreters import batching, partial_eval
from jax.extend.core import Primitive

from .jaxprs import AnyJaxpr

Rule = Callable[..., Any]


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
