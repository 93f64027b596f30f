"""Effects: ours, and what other people's mean for running a program again."""

from dataclasses import dataclass
from typing import Any

from jax._src import callback, core, debugging, effects
from jax.extend.core import Effect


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
