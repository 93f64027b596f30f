"""Reading and evaluating jaxprs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax._src import ad_util, core, shard_map, sharding_impls, source_info_util
from jax._src.interpreters import partial_eval
from jax.extend.core import JaxprEqn

# A `Jaxpr` or a `ClosedJaxpr`. JAX 0.12 merges the two.
AnyJaxpr = Any
T = TypeVar("T")


def opened(jaxpr: AnyJaxpr) -> tuple[Any, list[Any]]:
    """The plain jaxpr, and the values of its `constvars`."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def without_dead_code(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """`jaxpr` with the same inputs and outputs, less the equations that nothing needs."""
    plain, consts = opened(jaxpr)
    live, _ = partial_eval.dce_jaxpr(plain, [True] * len(plain.outvars), instantiate=True)
    return live if plain is jaxpr else core.ClosedJaxpr(live, consts)


def consts_as_inputs(closed: AnyJaxpr) -> AnyJaxpr:
    """A jaxpr that takes the constants of `closed` as its first inputs, and holds none."""
    return partial_eval.convert_constvars_jaxpr(closed.jaxpr)


def scan_operands(eqn: JaxprEqn, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """One item for each operand of a scan, split into constants, carry and scanned."""
    if "num_consts" in eqn.params:
        return _split(items, eqn.params["num_consts"], eqn.params["num_carry"])
    consts, carry, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return _split(items, len(list(consts)), len(list(carry)))


def while_operands(params: dict[str, Any], items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """The same for a while loop: the test's constants, the body's constants and the carry."""
    return _split(items, params["cond_nconsts"], params["body_nconsts"])


def call_operands(eqn: JaxprEqn, items: Sequence[T]) -> list[T]:
    """Of one item for each operand of a call, those that its body gets."""
    if eqn.primitive.name != "custom_linear_solve":
        return list(items)
    sizes = eqn.params["const_lengths"]
    start = sizes.matvec + sizes.vecmat
    return [*items[start : start + sizes.solve], *items[sum(sizes) :]]


def _split(items: Sequence[T], first: int, second: int) -> tuple[list[T], list[T], list[T]]:
    return list(items[:first]), list(items[first : first + second]), list(items[first + second :])


def zeros(aval: Any) -> Any:
    return ad_util.zeros_like_aval(aval)


def without_axis(x: Any, dim: int, axis: Any) -> Any:
    """The abstract value of one row of a batched operand."""
    return core.mapped_aval(axis.size, dim, core.typeof(x))


def varying(x: Any, axes: tuple[Any, ...]) -> Any:
    """`x`, typed as differing between the shards along `axes`, if `shard_map` tracks that."""
    return core.pvary(x, tuple(axis for axis in axes if axis not in core.typeof(x).mat.varying))


@contextlib.contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
    """Give what is bound inside the source line, names and settings of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def bind(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """Apply the operation of `eqn` to other operands."""
    result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def recorded_frames(eqn: JaxprEqn) -> list[tuple[str, int, str, int, int]]:
    """The frames from the function that JAX was tracing down to `eqn`, as fields of `Call`."""
    traceback = eqn.source_info.traceback
    if traceback is None:
        return []
    line = type(traceback).code_addr2line
    return [
        (code.co_filename, line(code, offset), code.co_name, code.co_firstlineno, offset)
        for code, offset in reversed(list(zip(*traceback.raw_frames(), strict=True)))
    ]


def scope_names(eqn: JaxprEqn) -> list[str]:
    """The transformations and named scopes around `eqn`, outermost first."""
    return [entry.name for entry in eqn.source_info.name_stack.stack]


def bind_shard_map(params: dict[str, Any], *args: Any) -> list[Any]:
    primitive = shard_map.shard_map_p
    return list(primitive.bind(*args, **primitive.get_bind_params(params)))


def with_sharding(x: Any, sharding: Any) -> Any:
    """`x` under one of the `in_shardings` or `out_shardings` of a jit equation."""
    if isinstance(sharding, sharding_impls.UnspecifiedValue):
        return x
    return jax.jit(lambda x: x, out_shardings=sharding)(x)
