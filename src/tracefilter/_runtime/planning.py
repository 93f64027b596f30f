"""Decides what runs in place of the jaxpr of any jit: JAX's, Equinox's, Flax's, a solver's or ours.

They all end in JAX's dispatch, or in its lowering if they compile ahead of time. There a jaxpr that
holds a check is swapped for one that returns a flag.
"""

import weakref
from collections.abc import Hashable
from typing import Any, Protocol

import jax

from .. import _config
from .._checks.transport.flags import check_of
from .._compat import jaxprs, patches, provenance
from .._compat.calls.dispatch import Call, Params, Settings, read_settings
from .._compat.calls.flagged import Plan
from .._compat.calls.modes import find_watch
from .._compat.effects import CHECK_EFFECT
from .._compat.patches import Feature
from .._compat.types import AnyJaxpr
from .._frames.stack import warn_at_users_line
from .._guard import log_fault
from .._interpret.ours import check_p
from .._interpret.walk import inside_out, primitives_in
from .._report.notes import brief
from .as_written import call_as_written, names_as_written
from .donation.outlining import read_outline
from .donation.stand_ins import Outline, take_outline
from .host_side import HostSide
from .program import Program

# Each plan holds a copy of its jaxpr, since the jaxpr itself would keep the entry alive.
_plans: weakref.WeakKeyDictionary[AnyJaxpr, dict[object, Plan | None]] = weakref.WeakKeyDictionary()
_rewritten: weakref.WeakSet[AnyJaxpr] = weakref.WeakSet()  # JAX may show us these once more.
_not_waiting = weakref.WeakKeyDictionary[AnyJaxpr, bool]()


class Watcher(Protocol):
    """The value of `WATCH` during a watch. It is offered every jaxpr, with checks or without."""

    def read_options(self, jaxpr: AnyJaxpr, call: Call | None) -> Hashable:
        """All that its programs depend on, other than the jaxpr and the jit."""

    def is_for(self, jaxpr: AnyJaxpr) -> bool:
        """Whether a NaN in the results of this jaxpr may be an error."""

    def make_program(
        self, jaxpr: AnyJaxpr, settings: Settings, outline: Outline | None, fn: object, options: Any
    ) -> Program | None:
        """`None` if this jaxpr is not one to watch."""

    def note_a_call(self, options: Any) -> None:
        """A flagged program is about to run."""


def plan_for(params: Params, call: Call | None) -> Plan | None:
    """The planner that the table of patches gives to JAX's dispatch and lowering."""
    jaxpr = params["jaxpr"]
    watcher: Watcher | None = find_watch()
    if not (watcher or _holds_a_check(jaxpr)) or jaxpr in _rewritten:
        return None
    settings = read_settings(params)
    # Only a direct call shows which results replace which arguments, so any other must wait.
    may_return_early = call is not None and not watcher and _asks_not_to_wait(jaxpr)
    options = watcher and watcher.read_options(jaxpr, call)
    key = settings, options, may_return_early
    known = _plans.setdefault(jaxpr, {})
    if key not in known:
        known.setdefault(key, _make_plan(jaxpr, settings, watcher, options, call))
    plan = known[key]
    if watcher and plan:
        watcher.note_a_call(options)
    return plan


def _holds_a_check(jaxpr: AnyJaxpr) -> bool:
    """A droppable check has no effect, and one in a hijax operation shows only by its effect."""
    return CHECK_EFFECT in jaxpr.effects or check_p in primitives_in(jaxpr)


def _asks_not_to_wait(jaxpr: AnyJaxpr) -> bool:
    if jaxpr not in _not_waiting:
        eqns = (eqn for body in inside_out(jaxprs.opened(jaxpr)[0]) for eqn in body.eqns)
        waits = [check_of(eqn).waits for eqn in eqns if eqn.primitive is check_p]
        _not_waiting[jaxpr] = bool(waits) and not any(waits)
    return _not_waiting[jaxpr]


def _make_plan(
    jaxpr: AnyJaxpr, settings: Settings, watcher: Watcher | None, options: object, call: Call | None
) -> Plan | None:
    # This may warn, so it stands outside the block that swallows errors.
    may_restore = bool(settings.donated) and _config.restore() != "off" and _holds_a_check(jaxpr)
    can_revive = may_restore and patches.confirm(Feature.RESTORING)
    try:
        return _rewrite(jaxpr, settings, watcher, options, call, can_revive)
    except Exception as error:  # noqa: BLE001  JAX can still run the program as it is.
        log_fault("rewriting a program")
        why = brief(error)
    loss = "it is not watched" if watcher else "its checks use a callback, which gives no origin"
    warn_at_users_line(
        f"tracefilter could not rewrite {provenance.name_of(jaxpr)} on JAX {jax.__version__}, "
        f"so {loss}. The rewrite raised {why}"
    )
    return None


def _rewrite(
    jaxpr: AnyJaxpr,
    settings: Settings,
    watcher: Watcher | None,
    options: object,
    call: Call | None,
    can_revive: bool,
) -> Plan | None:
    """`None` if there is nothing to flag."""
    if jaxprs.has_custom_types(jaxpr):
        return None
    outline, plain = take_outline(jaxprs.copy(jaxpr))
    fn, names = call and call_as_written(call).fn, None
    if call and not (outline or watcher) and _asks_not_to_wait(jaxpr):
        names = names_as_written(call, has_returned=False)
        outline = read_outline(plain, call, names)
    program = watcher.make_program(plain, settings, outline, fn, options) if watcher else None
    if program is None:
        if not _holds_a_check(plain):
            return None
        program = Program(plain, settings, outline, can_revive=can_revive, fn=fn)
        if not program.flags.sites:  # They were dead code, or cannot be reached.
            return None
    flagged = HostSide(program, settings, outline, names)
    _rewritten.add(flagged.jaxpr)
    return Plan(flagged, program.spared)
