"""`compare_jaxprs`: the sizes of several programs, beside what XLA expects them to cost."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax

from .._compat.jaxprs import JAXPR, opened
from .._compat.types import AnyJaxpr, Aval
from .._values.text import one_line
from .size import JaxprSize, jaxpr_size, traced

_COLUMNS = ("equations", "live", "depth", "flops", "bytes")


@dataclass(frozen=True, repr=False)
class Cost(JaxprSize):
    """A size with XLA's estimates for the compiled program, which are `None` if it has none."""

    flops: int | None
    bytes: int | None  # read and written


class Comparison(dict[str, Cost]):
    """The cost of each program by name. It prints as a table."""

    def __repr__(self) -> str:
        rows = [["", *_COLUMNS]]
        for name, cost in self.items():
            values = (getattr(cost, column) for column in _COLUMNS)
            rows.append([one_line(str(name)), *("?" if v is None else f"{v:,}" for v in values)])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
        )


def compare_jaxprs(
    programs: Mapping[str, Callable[..., object] | AnyJaxpr], /, *args: object, **kwargs: object
) -> Comparison:
    """Measure several versions of a program side by side. Each is compiled, but none is run.

    Args:
        programs: Functions by name. A jaxpr may stand in for one, and ignores the arguments.
        *args: The arguments for every function. Those other than arrays stay static.
        **kwargs: The keyword arguments for every function.

    Returns:
        A dict that prints as a table. Each value is a `JaxprSize` with XLA's estimates of `flops`
        and of `bytes` read and written.

    Raises:
        TypeError: If `programs` is not a mapping of functions or jaxprs.
        ValueError: If it is empty.

    Example:
        >>> import jax.numpy as jnp, tracefilter
        >>> versions = {"product": lambda x: x * x * x * x, "power": lambda x: x**4}
        >>> costs = tracefilter.compare_jaxprs(versions, jnp.ones(8))
        >>> costs["product"].equations, costs["power"].equations
        (3, 1)
    """
    if not isinstance(programs, Mapping):
        raise TypeError(f"Expected a dict of names to functions, not {type(programs).__name__}.")
    if not programs:
        raise ValueError("There are no programs to compare.")
    comparison = Comparison()
    for name, program in programs.items():
        try:
            is_jaxpr = isinstance(program, JAXPR)
            staged = _retraced(program) if is_jaxpr else traced(program, args, kwargs)
            size = jaxpr_size(program if is_jaxpr else staged.jaxpr)
            flops, moved = _estimates(staged)
            comparison[name] = Cost(**vars(size), flops=flops, bytes=moved)
        except Exception as error:
            error.add_note(f"While measuring {name!r}.")
            raise
    return comparison


def _estimates(staged: jax.stages.Traced) -> list[int | None]:
    """Flops and bytes."""
    analysis = staged.lower().compile().cost_analysis()
    if analysis is None:
        return [None, None]
    # XLA leaves out what is zero, and gives a negative number for what it does not know.
    found = (analysis.get(name, 0) for name in ("flops", "bytes accessed"))
    return [int(value) if value >= 0 else None for value in found]


def _retraced(jaxpr: AnyJaxpr) -> jax.stages.Traced:
    """`jaxpr` ready to compile. Its constants become inputs: an open jaxpr has no values."""
    plain, _ = opened(jaxpr)
    consts = [_like(variable.aval) for variable in plain.constvars]
    args = [_like(variable.aval) for variable in plain.invars]
    run = jax.jit(lambda consts, args: jax.core.eval_jaxpr(plain, consts, *args))
    return run.trace(consts, args)


def _like(aval: Aval) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
