"""A program with a check on each operation that can go wrong, or with its own NaNs healed."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn

from .. import _config
from .._checks.request import Request, apply
from .._checks.transport.stopping import HARMFUL
from .._frames import stack as stacks
from .._interpret.walk import primitives_of, stack_of
from .._jax import equations, jaxprs, provenance, splicing
from .._jax.splicing import Spot
from .._jax.types import AnyJaxpr, Rule, Values
from .._trees.leaves import PyTree, is_inexact
from . import integers, nans

_MOST_LEAVES = 64  # in one check
_NAN_MESSAGE = "A NaN was made"
_HEALED = 0.5  # what stands in for a NaN


def add_checks(jaxpr: AnyJaxpr, *, keeps_rules: bool = False) -> AnyJaxpr:
    """What has its checks already is left alone. With `keeps_rules` it may be differentiated."""
    mode = _config.on_error()
    if mode == "off":
        return jaxpr
    return splicing.spliced(jaxpr, _Checker(mode, keeps_rules).replace, _may_need_checks_inside)


def add_checks_to_branch(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """`add_checks`, for a body that vmap is about to run for elements that do not reach it.

    It gets its checks now, so that they are gated, and is marked as having them.
    """
    checked = add_checks(jaxprs.expanded(jaxpr), keeps_rules=True)
    return jaxprs.retrace(jaxpr, mark_as_checked(checked))


def mark_as_checked(jaxpr: AnyJaxpr) -> Rule:
    """Make the function that runs `jaxpr`, in a scope that says it has its checks."""
    plain, consts = jaxprs.opened(jaxpr)

    def run(*args: Array) -> Values:
        with jax.named_scope(provenance.STRICT_SCOPE):  # `provenance.is_strict` looks for it.
            return list(jax.core.eval_jaxpr(plain, consts, *args))

    return run


def _may_need_checks_inside(spot: Spot) -> bool:
    if provenance.is_strict(spot.eqn):
        return False
    may_misuse_integers = not integers.PRIMITIVES.isdisjoint(primitives_of(spot.eqn))
    return may_misuse_integers or nans.holds_user_code(spot.eqn)


class _Checker:
    """Puts the checks behind the equations of one program."""

    def __init__(self, mode: _config.OnError, keeps_rules: bool) -> None:
        self._mode = mode
        self._keeps_rules = keeps_rules
        self._group_suspects = functools.cache(_group_suspects)  # once for each body

    def replace(self, spot: Spot) -> Sequence[JaxprEqn]:
        eqns = [spot.eqn]
        if provenance.is_strict(spot.eqn):
            return eqns
        # In this mode a failed check only makes a NaN, so a NaN needs no check.
        only_makes_nans = self._mode == "nan"
        if self._keeps_rules and not only_makes_nans:
            eqns = _check_beside_custom_rule(spot)
        check = functools.partial(self._check, spot)
        eqns = integers.add_checks(spot, eqns, check, only_makes_nans)
        if only_makes_nans:
            return eqns
        # A body that is all a library's is looked at from outside, as a part of its unit.
        if spot.outer is None or nans.holds_user_code(spot.outer.eqn):
            for group in self._group_suspects(spot.jaxpr).get(spot.number, ()):
                eqns.append(self._make_nan_check(spot, group))
        return eqns

    def _make_nan_check(self, spot: Spot, group: list[nans.Suspect]) -> JaxprEqn:
        variables = []
        for suspect in group:
            variables += [suspect.value, *suspect.inputs]
        operands = list(dict.fromkeys(variables))

        def run(*args: Array) -> None:
            values = dict(zip(operands, args, strict=True))
            leaves = [values[suspect.value] for suspect in group]
            masks = nans.mask_made_nans(group, values)
            if len(group) == 1:  # A single array needs no path.
                self._check(spot, leaves[0], masks[0], _NAN_MESSAGE)
            else:
                self._check(spot, leaves, masks, _NAN_MESSAGE)

        return splicing.call(spot.eqn, run, operands)

    def _check(
        self, spot: Spot, tree: PyTree, pred: PyTree, fmt: str, values: PyTree = None
    ) -> PyTree:
        """Do what a `raise_if` on the user's line of this equation would do."""
        stack: stacks.Stack = ()
        for ancestor in spot.lineage():
            stack += stack_of(ancestor.eqn)
        request = Request(
            pred=pred,
            fmt=fmt,
            values=values,
            where=None,
            name=None,
            on_error=self._mode,
            droppable=False,
            error=None,
            stack=(stacks.innermost(stack),),
        )
        return apply(request, tree)


def _check_beside_custom_rule(spot: Spot) -> list[JaxprEqn]:
    """A custom derivative replaces the body that has the checks, so that body also runs alone."""
    original = spot.jaxpr.eqns[spot.number]
    got_checks = spot.eqn is not original
    call = equations.read(spot.eqn)
    has_rule = isinstance(call, equations.CustomJvp | equations.CustomVjp)
    may_run_twice = not original.effects and HARMFUL.isdisjoint(primitives_of(original))
    if not (got_checks and has_rule and may_run_twice):
        return [spot.eqn]

    def check(*args: Array) -> None:
        mark_as_checked(call.bodies["call"])(*lax.stop_gradient(args))

    return [splicing.call(original, check, original.invars), original]


@dataclass
class _Group:
    suspects: list[nans.Suspect]
    last: int  # the number of the equation that makes the last of them


def _group_suspects(jaxpr: Jaxpr) -> dict[int, list[list[nans.Suspect]]]:
    """List the values to check together, by the number of the equation that makes the last.

    Those of one expression share a check, as in a loop over layers, which compiles much sooner.
    No check is put off beyond a loop or a callback.
    """
    suspects = nans.find_suspects(jaxpr, nans.holds_user_code)
    groups = []
    open_groups: dict[object, _Group] = {}
    for number, eqn in enumerate(jaxpr.eqns):
        if not HARMFUL.isdisjoint(primitives_of(eqn)):
            open_groups.clear()
        if number not in suspects or provenance.is_strict(eqn):
            continue
        expression = stacks.to_user(stack_of(eqn)), provenance.phase_of(eqn, "forward")
        for suspect in suspects[number]:
            group = open_groups.get(expression)
            if group is None or len(group.suspects) == _MOST_LEAVES:
                group = _Group([], number)
                open_groups[expression] = group
                groups.append(group)
            group.suspects.append(suspect)
            group.last = number

    by_last = defaultdict[int, list[list[nans.Suspect]]](list)
    for group in groups:
        by_last[group.last].append(group.suspects)
    return by_last


def heal_nans(jaxpr: AnyJaxpr, phase: provenance.Phase) -> AnyJaxpr:
    """Put a number in place of each NaN that `jaxpr` makes, or that is in a backward pass.

    Only those that it merely passes on are left. A while loop is taken whole, since it might not
    end if the NaN that ends it were healed.
    """

    def is_backward(eqn: JaxprEqn) -> bool:
        return provenance.phase_of(eqn, phase) == "backward"

    def is_entered(eqn: JaxprEqn) -> bool:
        if is_backward(eqn) or isinstance(equations.read(eqn), equations.While):
            return False
        return nans.holds_user_code(eqn)

    @functools.cache  # once for each body
    def find_suspects(body: Jaxpr) -> dict[int, list[nans.Suspect]]:
        return nans.find_suspects(body, is_entered)

    def replace(spot: Spot) -> Sequence[JaxprEqn]:
        if is_backward(spot.eqn):
            suspects = _suspect_every_float(spot.eqn)
        else:
            suspects = find_suspects(spot.jaxpr).get(spot.number, [])
        eqns = [spot.eqn]
        for suspect in suspects:
            heal = functools.partial(_heal, suspect)
            eqns = splicing.followed(eqns, suspect.value, heal, suspect.inputs)
        return eqns

    return splicing.spliced(jaxpr, replace, lambda spot: is_entered(spot.eqn))


def _suspect_every_float(eqn: JaxprEqn) -> list[nans.Suspect]:
    """With no inputs to blame, each NaN in a result counts as made by `eqn`."""
    suspects = []
    for result in eqn.outvars:
        if is_inexact(getattr(result.aval, "dtype", int)):
            suspects.append(nans.Suspect(result, aligned=[], unaligned=[]))
    return suspects


def _heal(suspect: nans.Suspect, value: Array, *inputs: Array) -> Values:
    values = dict(zip([suspect.value, *suspect.inputs], [value, *inputs], strict=True))
    [made] = nans.mask_made_nans([suspect], values)
    return [lax.select(made, lax.full_like(value, _HEALED), value)]
