"""Running pieces of a program again, without their side effects."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import DropVar

from .._checks.rewrite import Place, Result
from .._checks.silence import Silence
from .._jax import jaxprs
from .._jax.primitives import has_hidden_state
from .._jaxprs.walk import bodies
from .budget import Unexplained
from .graph import Node, Output, Source

_RESHAPES = ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "transpose")


class Quiet(Silence):
    replaces = Silence.replaces | {"io_callback"}

    def replace(self, at: Place, args: list[Any], state: None) -> Result:
        if at.eqn.primitive.name != "io_callback":
            return super().replace(at, args, state)
        if not all(isinstance(result, DropVar) for result in at.eqn.outvars):
            raise Unexplained(
                "the value depends on an io_callback, which a replay must not call again. "
                "Pass its result in as an argument"
            )
        return [jaxprs.zeros(result.aval) for result in at.eqn.outvars], None


def require_replayable(effects: Any) -> None:
    if any(map(has_hidden_state, effects)):
        raise Unexplained(
            "the value depends on a Ref or another effect that a replay must not repeat. "
            "Call tracefilter.explain on a pure part of the program"
        )


def run(node: Node, args: Sequence[Any]) -> list[Any]:
    """The results of one node."""
    eqn = node.at.eqn
    require_replayable(eqn.effects)
    with jaxprs.context_of(eqn):
        step = lambda *args: Quiet().step(node.at, list(args), None)[0]  # noqa: E731
        if bodies(eqn) and eqn.effects:
            return list(jax.jit(step)(*args))
        return jaxprs.run_once(eqn, args) if not eqn.effects else step(*args)


def mask_chain(source: Source) -> list[Node]:
    """The nodes, first to last, that make `source` out of a boolean array without arithmetic."""
    chain: list[Node] = []
    while isinstance(source, Output) and source.node.name in _RESHAPES:
        chain.insert(0, source.node)
        if source.node.at.eqn.invars[0].aval.dtype == np.bool_:
            return chain
        source = source.node.operands[0]
    return []


def run_masked(node: Node, args: Sequence[Any], side: int, chain: list[Node], mask: Any) -> list[Any]:
    """A product with a boolean mask, compiled as one piece, as it was in the program.

    XLA may turn it into a select, which clears a NaN that the bare product would keep.
    """

    def product(other: Any, factor: Any) -> list[Any]:
        for link in chain:
            [factor] = jaxprs.bind(link.at.eqn, [factor])
        return jaxprs.bind(node.at.eqn, [other, factor] if side else [factor, other])

    return list(jax.jit(product)(args[1 - side], mask))
