"""Programs that write to Refs."""

import jax

from . import jaxprs, private
from .effects import writes_a_ref
from .types import AnyJaxpr

_discharge_state = private.find("jax._src.state.discharge:discharge_state")


def find_written(closed: AnyJaxpr) -> list[int]:
    """The positions of the Refs among its constants and its inputs, if it writes to any of them."""
    if not any(map(writes_a_ref, closed.effects)):
        return []
    return _find_refs(jaxprs.consts_as_inputs(closed))


def discharge(closed: AnyJaxpr) -> AnyJaxpr:
    """A pure jaxpr, whose first inputs are the constants of `closed`.

    It takes the value of each Ref. After its results come those that `find_written` lists.
    """
    lifted = jaxprs.as_closed(jaxprs.consts_as_inputs(closed))
    pure = _discharge_state(lifted)
    plain, consts = jaxprs.opened(pure)
    count = len(closed.out_avals) + len(find_written(closed))
    names = plain.debug_info.with_unknown_names()
    return jaxprs.as_closed(plain.replace(outvars=plain.outvars[:count], debug_info=names), consts)


def _find_refs(plain: AnyJaxpr) -> list[int]:
    return [n for n, x in enumerate(plain.invars) if isinstance(x.aval, jax.ref.AbstractRef)]
