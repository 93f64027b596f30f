"""What the host does around each call of a flagged program: restore, report, or put it aside."""

import functools
from collections.abc import Callable

from jax import Array
from jax.extend.core.primitives import jit_p

from .._compat import provenance
from .._compat.calls.dispatch import Call, Settings, read_flag
from .._compat.calls.flagged import Packing
from .._compat.calls.linearizing import find_residuals
from .._compat.calls.reviving import is_deleted, revive
from .._compat.frames import primitive_run_by
from .._compat.types import XLA_ERRORS, Values
from .._frames.stack import Stack
from .._frames.trimming import without_ours
from .._guard import surviving
from .._libraries.jits import Labelled
from .._libraries.layers import Name
from .._report.errors import tidy
from .._trees.leaves import PyTree
from .._values.device import unguarded
from . import interrupts, pending
from .as_written import find_transformed_call, is_transposing, names_as_written, results_as_written
from .both_passes import name_backward_inputs
from .donation.stand_ins import Outline
from .program import Inputs, Program


class HostSide:
    """A `Program`, packed, with the methods that `Flagged` in `_compat/calls/flagged.py` explains."""

    def __init__(
        self,
        program: Program,
        settings: Settings,
        outline: Outline | None,
        names: list[Name] | None = None,
    ) -> None:
        """`names` are those of the inputs, for a failure that is reported after its call."""
        self._program, self._names = program, names
        self._follows_earlier_calls = outline is not None
        self._packing = Packing(program.flags.jaxpr, program.run)
        self.jaxpr, self.settings = self._packing.jaxpr, settings
        self.waits, self.raises = program.waits, program.raises
        self.read: Callable[[Array], int] = program.read
        self.reads_results = program.reads_results
        # `tracefilter.jit` finishes the earlier calls by itself, and so can keep to C++.
        finishes_earlier = not (outline is None or outline.is_marked or program.waits)
        self.must_prepare = finishes_earlier or program.depends_on_caller

    def prepare(self) -> None:
        if self._follows_earlier_calls:
            pending.finish_earlier()

    def restore(self, results: Values, call: Call) -> None:
        for position, result in self._program.returned_inputs(results).items():
            if is_deleted(call.inputs[position]):
                with surviving("handing back a donated argument"), unguarded():
                    revive(call.inputs[position], result, call.layouts.get(position))

    def report(self, results: Values, call: Call, caller: Stack | None = None) -> None:
        returned = self._packing.unpack(results)
        if caller is None and self.raises(read_flag(returned.flag)):
            pending.finish_earlier()  # An earlier call that did not wait may be the cause.
        inputs = _inputs(call, caller)
        if _name_primitive(call):
            inputs = inputs._replace(own_results=functools.partial(self._label_results, call))
        if names := self._names:
            inputs = inputs._replace(names=lambda: names)
        self._program.report(returned, inputs)

    def _label_results(self, call: Call, results: Values) -> PyTree:
        """A primitive gives a flat list, but the user gets the tree of a jit or of a loop."""
        if not call.is_bound:
            paths = provenance.name_results_of_loop(self._program.flags.jaxpr)
            return list(results) if paths is None else Labelled(paths, results)
        outer = find_transformed_call()
        if outer and outer.out_tree.num_leaves == len(results) and not _find_residuals(call):
            return results_as_written(outer, results)
        return list(results)

    def defer(self, results: Values, call: Call) -> None:
        read = functools.partial(self.read, self._packing.flag_of(results))
        pending.add(read, functools.partial(self._report_late, results, call))

    def _report_late(self, results: Values, call: Call, caller: Stack) -> None:
        try:
            read_flag(self._packing.flag_of(results))
        except XLA_ERRORS as error:
            raise self.instead_of(error, call)  # noqa: B904
        self.report(results, call, caller)

    def can_hold(self) -> bool:
        return self._program.donates(self.settings) and not interrupts.is_holding()

    def hold(self, interrupt: BaseException, old_state: Values) -> None:
        interrupts.hold(interrupt, old_state)

    def instead_of(self, error: Exception, call: Call | None) -> Exception:
        return self._program.instead_of(error, None if call is None else _inputs(call))

    def tidy(self, error: Exception) -> None:
        error.__traceback__ = without_ours(error.__traceback__)
        tidy(error)


def _inputs(call: Call, caller: Stack | None = None) -> Inputs:
    names = functools.partial(_name_inputs, call, has_returned=caller is not None)
    own_results = functools.partial(results_as_written, call)
    residuals = functools.partial(_find_residuals, call)
    return Inputs(call.inputs, call.settings, names, caller, own_results, residuals)


def _name_inputs(call: Call, *, has_returned: bool) -> list[Name]:
    if _name_primitive(call) and not has_returned and is_transposing():
        return name_backward_inputs(call.inputs)
    return names_as_written(call, has_returned=has_returned)


def _find_residuals(call: Call) -> set[int]:
    primitive = _name_primitive(call)
    return find_residuals(primitive, call.out_tree.num_leaves) if primitive else set()


def _name_primitive(call: Call) -> str | None:
    """The primitive that was bound, unless this is a direct call of a jitted function."""
    return jit_p.name if call.is_bound else primitive_run_by(call.fn)
