"""The protocol of a flagged call: how its results are packed, and how it ends.

A flagged jaxpr has the inputs and results of the original. Then comes its flag, an int32 that is
not 0 if the call needs attention, and then the leaves of its side results. Every way in which JAX
runs a program gets that flat list, and ends in `Ending`. Each result costs time, so any sizes for
the history travel behind the flag, in the same array.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array
from jax.tree_util import PyTreeDef

from .. import jaxprs, private
from ..lowering import replicated
from ..types import XLA_ERRORS, AnyJaxpr, Values
from .dispatch import Call, Params, Settings
from .reviving import holder, is_deleted

# What signal handlers raise to end a program. SIGTERM's often calls `sys.exit`.
INTERRUPTS = (KeyboardInterrupt, SystemExit)

_UNSPECIFIED = private.find("jax._src.sharding_impls:UNSPECIFIED")


class Returned(NamedTuple):
    """What a flagged program returns. The user sees only its `results`."""

    results: Values
    flag: Array
    sides: dict[str, Any]  # pytrees by name, which the host reads if it wants them
    sizes: Sequence[Array] = ()  # vectors of float32. Once they are packed, `flag` holds them.


class Packing:
    """`run`, which stands in for the jaxpr `original`, traced to a flagged jaxpr."""

    def __init__(self, original: AnyJaxpr, run: Callable[[Sequence[Array]], Returned]) -> None:
        def packed(*args: Array) -> Values:
            returned = run(args)
            side_leaves, self._sides = jax.tree.flatten(returned.sides)
            return [*returned.results, _join(returned.flag, returned.sizes), *side_leaves]

        self.jaxpr = jaxprs.retrace(original, packed)
        self._count = len(original.out_avals)

    def flag_of(self, flat: Values) -> Array:
        return flat[self._count]

    def unpack(self, flat: Sequence[Any]) -> Returned:
        """From one item for each result of the flagged jaxpr."""
        sides = jax.tree.unflatten(self._sides, flat[self._count + 1 :])
        return Returned(list(flat[: self._count]), flat[self._count], sides)


def _join(flag: Array, sizes: Sequence[Array]) -> Array:
    if not sizes:
        return flag
    bits = [jax.lax.bitcast_convert_type(x, flag.dtype) for x in sizes]
    return replicated(jax.numpy.concatenate([flag.reshape(1), *bits]))


class Flagged(Protocol):
    """A flagged program, as the host sees it. The `results` that its methods get are packed."""

    settings: Settings
    waits: bool
    must_prepare: bool  # whether a jit's calls must come through Python, for `prepare`
    read: Callable[[Array], int]  # waits for the flag of a call, and may be given one twice
    reads_results: bool  # whether `read` takes a tree of the results instead, as its flag is blank

    @property
    def jaxpr(self) -> AnyJaxpr: ...

    def prepare(self) -> None:
        """Act before a call that Python makes."""

    def raises(self, flag: int) -> bool:
        """Whether a check that raises has failed, so that the results are not the program's."""

    def restore(self, results: Values, call: Call) -> None:
        """Give the donated inputs of such a call back. This may be done twice."""

    def report(self, results: Values, call: Call) -> None:
        """Act on a flag that is set."""

    def defer(self, results: Values, call: Call) -> None:
        """Keep a call that does not wait, to read its flag later. This may be done twice."""

    def can_hold(self) -> bool:
        """Whether Ctrl-C would lose donated state now, and is the first."""

    def hold(self, interrupt: BaseException, old_state: Values) -> None:
        """Raise `interrupt` once the caller has replaced the arrays that a call deleted."""

    def instead_of(self, error: Exception, call: Call | None) -> Exception:
        """The error to raise for a call that did not return."""

    def tidy(self, error: Exception) -> None:
        """Have the last word on an error that is leaving."""


class Plan(NamedTuple):
    """What to run in place of a jit's own program."""

    flagged: Flagged
    spared: Collection[int] = ()  # the inputs that are not donated after all

    def apply(self, params: Params) -> Params:
        """The parameters of a jit, changed to follow the plan."""
        changed = dict(params)
        if self.spared:
            given = enumerate(params["donated_invars"])
            changed["donated_invars"] = tuple(x and i not in self.spared for i, x in given)
        extras = len(self.flagged.jaxpr.out_avals) - len(params["out_shardings"])
        changed["jaxpr"] = self.flagged.jaxpr
        changed["out_shardings"] = (*params["out_shardings"], *[_UNSPECIFIED] * extras)
        changed["out_layouts"] = (*params["out_layouts"], *[None] * extras)
        return changed


# It also gets the call, if that is a direct one. `None` leaves the program as it is.
Planner = Callable[[Params, Call | None], Plan | None]


class Ending:
    """The end of one call, in two steps, because C++ wants the output before it shows the inputs.

    Attributes:
        output: What the call returns. If it is going to raise, this is a new, empty object, so
            that no constructor of the user's runs on results that are restored or blank.
    """

    def __init__(self, flagged: Flagged, out_tree: PyTreeDef, results: Values) -> None:
        self._flagged, self._out_tree, self._results = flagged, out_tree, results
        self._interrupt: BaseException | None = None
        self._flag: int | None = None  # until it is read
        self._raises = False
        self.output = object()

    def wait(self) -> None:
        """Read the flag, if the call waits, and build the output."""
        try:
            self._build_output()
        except INTERRUPTS as interrupt:
            self.wait_in_spite_of(interrupt)

    def wait_in_spite_of(self, interrupt: BaseException) -> None:
        """After a first Ctrl-C, which would leave nobody with the state. A second is not caught."""
        if not self._flagged.can_hold():
            raise interrupt
        self._interrupt = interrupt
        self._build_output()

    def _build_output(self) -> None:
        count = self._out_tree.num_leaves
        own = self._results[:count]
        flag: Any = own if self._flagged.reads_results else self._results[count]
        if not self._flagged.waits:
            try:
                self.output = self._out_tree.unflatten(own)
                return
            except Exception:
                # A constructor may have refused the results of a call that failed.
                if not self._flagged.raises(self._flagged.read(flag)):
                    raise
        self._flag = self._flagged.read(flag)
        self._raises = self._flagged.raises(self._flag)
        if not self._raises:
            self.output = self._out_tree.unflatten(own)

    def finish(self, describe: Callable[[], Call]) -> None:
        """Raise, warn or leave the flag for later. `describe` gives the call."""
        if self._flag == 0 and self._interrupt is None:
            return
        try:
            call = self._secure(describe())
        except INTERRUPTS as caught:
            self._interrupt = caught
            call = self._secure(describe())
        if self._interrupt is not None:
            old_state = [holder(x) for x in call.inputs if is_deleted(x)]
            if self._raises or not (old_state and self._flagged.can_hold()):
                raise self._interrupt
            self._flagged.hold(self._interrupt, old_state)
        if self._flag:
            self._flagged.report(self._results, call)

    def _secure(self, call: Call) -> Call:
        """Do what must not be left half done."""
        if self._raises:
            self._flagged.restore(self._results, call)
        elif self._flag is None:
            self._flagged.defer(self._results, call)
        return call


def run(
    flagged: Flagged,
    out_tree: PyTreeDef,
    execute: Callable[[], Values],
    describe: Callable[[], Call],
) -> object:
    """The output of a call that Python makes by `execute`."""
    __tracebackhide__ = True
    try:
        flagged.prepare()
        try:
            ending = Ending(flagged, out_tree, execute())
            ending.wait()
        except XLA_ERRORS as error:
            raise flagged.instead_of(error, describe())  # noqa: B904
        ending.finish(describe)
    except Exception as error:
        flagged.tidy(error)
        raise
    return ending.output
