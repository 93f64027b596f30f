"""Makes one jaxpr of a forward and a backward program, as `grad` inside a jit would have."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, new_jaxpr_eqn, primitives

from . import equations
from .jaxprs import opened
from .types import AnyJaxpr

Atom = Var | Literal


class Joined(NamedTuple):
    """Its inputs are those of the backward program, and then those of the forward one.

    Its only equation is a call, whose body has the equations of both.
    """

    jaxpr: AnyJaxpr
    offset: int  # the number in that body of the backward program's first equation


def join(
    forward: AnyJaxpr,
    backward: AnyJaxpr,
    wiring: Mapping[int, int],
    source: source_info_util.SourceInfo,
    *,
    is_bare: bool,
) -> Joined:
    """`wiring` gives the result of `forward` that replaces an input of `backward`, by position.

    The call has the stack and the named scopes of `source`. If it `is_bare`, the derivative was
    taken of a loop or a branch, and not of a jit.
    """
    avals = [*backward.in_avals, *forward.in_avals]
    inputs, count = [Var(aval) for aval in avals], len(backward.in_avals)
    body = _Body()
    # A derivative is matched with its operation only in one body, so the forward jit is opened.
    saved = body.add(forward, inputs[count:], opens_jits=True)
    offset = len(body.eqns)
    operands = [saved[wiring[i]] if i in wiring else inputs[i] for i in range(count)]
    outputs = body.add(backward, operands, opens_jits=False)
    body.eqns[offset:] = map(_mark_as_backward, body.eqns[offset:])

    # A bare loop is traced when it runs, and gets the whole stack, which the call has already.
    whole_stacks = [source.traceback]
    if is_bare:
        whole_stacks.append(body.eqns[offset].source_info.traceback)
    body.eqns = [_without_stacks(eqn, whole_stacks) for eqn in body.eqns]

    names = backward.jaxpr.debug_info.with_unknown_names()
    effects = {effect for eqn in body.eqns for effect in eqn.effects}
    inner = Jaxpr(list(body.consts), inputs, outputs, body.eqns, effects, names)
    params = {"call_jaxpr": ClosedJaxpr(inner, list(body.consts.values()))}
    args, results = [Var(aval) for aval in avals], [Var(x.aval) for x in outputs]
    call = new_jaxpr_eqn(args, results, primitives.closed_call_p, params, effects, source)
    return Joined(ClosedJaxpr(Jaxpr([], args, results, [call], effects, names), []), offset)


class _Body:
    """The equations of several jaxprs, one after the other."""

    def __init__(self) -> None:
        self.eqns: list[JaxprEqn] = []
        self.consts: dict[Var, object] = {}

    def add(self, jaxpr: AnyJaxpr, operands: Sequence[Atom], *, opens_jits: bool) -> list[Atom]:
        """Append the equations of `jaxpr`, applied to `operands`, and give its results."""
        plain, consts = opened(jaxpr)
        renamed: dict[Var, Atom] = dict(zip(plain.invars, operands, strict=True))

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [renamed[x] if isinstance(x, Var) else x for x in atoms]

        for variable, value in zip(plain.constvars, consts, strict=True):
            renamed[variable] = new = Var(variable.aval)
            self.consts[new] = value
        for eqn in plain.eqns:
            equation = equations.read(eqn)
            if opens_jits and isinstance(equation, equations.Jit):
                results = self.add(equation.bodies["call"], read(eqn.invars), opens_jits=False)
            else:
                results = [Var(x.aval) for x in eqn.outvars]
                self.eqns.append(eqn.replace(invars=read(eqn.invars), outvars=results))
            renamed.update(zip(eqn.outvars, results, strict=True))
        return read(plain.outvars)


def _without_stacks(eqn: JaxprEqn, tracebacks: Sequence[object]) -> JaxprEqn:
    if not any(eqn.source_info.traceback is x for x in tracebacks):
        return eqn
    source = source_info_util.new_source_info().replace(name_stack=eqn.source_info.name_stack)
    bare: JaxprEqn = eqn.replace(source_info=source)
    return bare


def _mark_as_backward(eqn: JaxprEqn) -> JaxprEqn:
    """`provenance.phase_of` looks for this name."""
    names = source_info_util.NameStack().transform("transpose") + eqn.source_info.name_stack
    marked: JaxprEqn = eqn.replace(source_info=eqn.source_info.replace(name_stack=names))
    return marked
