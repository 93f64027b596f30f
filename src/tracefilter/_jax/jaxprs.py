"""Reading and evaluating jaxprs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jax._src import core, source_info_util
from jax._src.interpreters import partial_eval
from jax.extend.core import JaxprEqn

# A `Jaxpr` or a `ClosedJaxpr`. JAX 0.12 merges the two.
AnyJaxpr = Any


def opened(jaxpr: AnyJaxpr) -> tuple[Any, list[Any]]:
    """The plain jaxpr, and the values of its `constvars`."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def without_dead_code(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """`jaxpr` with the same inputs and outputs, less the equations that nothing needs."""
    plain, consts = opened(jaxpr)
    live, _ = partial_eval.dce_jaxpr(plain, [True] * len(plain.outvars), instantiate=True)
    return live if plain is jaxpr else core.ClosedJaxpr(live, consts)


def scan_sizes(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(list(consts)), len(list(carry))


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
    """The stack on which `eqn` was traced, outermost first, as the fields of `Call`."""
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
