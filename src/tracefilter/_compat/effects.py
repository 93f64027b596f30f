"""Effects: ours, and what other people's mean for running a program again.

An effect whose class this JAX lacks counts as one that we have never heard of, which is safe.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from jax.extend.core import Effect

from . import private
from .primitives import PRINTS, io_callback_p


@dataclass(frozen=True)
class _Ours(Effect):
    """An unordered effect that every transformation allows and none drops."""

    name: str


CHECK_EFFECT, PRINT_EFFECT = _Ours("Check"), _Ours("Print")

_COLLECTIVE = private.find("jax._src.core:NamedAxisEffect")
_INNER_REF = private.find("jax._src.core:InternalMutableArrayEffect")
_READS = private.find("jax._src.state:ReadEffect")
_WRITES = (private.find("jax._src.state:WriteEffect"), private.find("jax._src.state:AccumEffect"))
_OF_THE_HOST = (
    private.find("jax._src.callback:IOEffect"),
    private.find("jax._src.callback:OrderedIOEffect"),
    private.find("jax._src.debugging:DebugEffect"),
    private.find("jax._src.debugging:OrderedDebugEffect"),
)
# A replay leaves out callbacks and prints by their primitives. Without those it would repeat them.
_CAN_SILENCE = not any(isinstance(x, private.Missing) for x in (io_callback_p, *PRINTS))


def allow_our_effects(undo: ExitStack, allowed: Any) -> None:
    """Add them to one of JAX's sets of effects."""
    allowed.add_type(_Ours)


def is_observable(effect: Effect) -> bool:
    """Whether running a program twice would show this effect twice."""
    return not isinstance(effect, (_COLLECTIVE, _INNER_REF))


def has_hidden_state(effect: Effect) -> bool:
    """Whether this is an effect other than a check, a print, a callback or a collective."""
    if isinstance(effect, _OF_THE_HOST):
        return not _CAN_SILENCE
    return not isinstance(effect, (_COLLECTIVE, _Ours))


def can_run_in_a_loop(effect: Effect) -> bool:
    """Whether an equation with this effect is known to mean the same inside a loop of one trip.

    Making and freezing a Ref do not, and nor might an effect that we have never heard of.
    """
    return not has_hidden_state(effect) or isinstance(effect, _READS) or writes_a_ref(effect)


def is_ordered_by_position(effect: Effect) -> bool:
    """Whether its equation must keep its place among others. A collective only needs its data."""
    return not isinstance(effect, _COLLECTIVE)


def writes_a_ref(effect: Effect) -> bool:
    return isinstance(effect, _WRITES)
