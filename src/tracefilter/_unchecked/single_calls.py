"""One function of JAX's that is called outside any jit. A NaN that it makes is remembered."""

import dataclasses
import functools
import math
import sys
import traceback
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from .. import _config
from .._calls.program import Inputs
from .._frames import stack as stacks
from .._frames.expressions import keywords_at
from .._frames.registry import is_library, library_of
from .._guard import surviving
from .._interpret.walk import primitives_in, stack_of
from .._jax import jaxprs, provenance
from .._jax.calls.dispatch import NOT_IN_HOST_MEMORY, Settings
from .._jax.calls.flagged import Returned
from .._jax.calls.modes import WATCH
from .._jax.calls.reviving import is_deleted
from .._jax.types import AnyJaxpr, Values
from .._libraries.layers import name_operand
from .._origin.explain import find_origin
from .._report.origin import Origin
from .._report.reason_facts import FromArgument
from .._trees.leaves import PyTree
from .._values.device import unguarded
from . import ignoring, nans, remembered
from .attentive import NO_CHECK, Attentive, can_discard
from .nans import Criteria
from .remembered import Making, Mark
from .rerunning import mask_bad
from .sorting import Healed, Sorter, select_floats, survey


def is_worth_watching(jaxpr: AnyJaxpr, criteria: Criteria, is_following: bool) -> bool:
    """One that only moves numbers about matters only while there is a NaN to follow."""
    plain, _ = jaxprs.opened(jaxpr)
    is_ours = library_of(provenance.defined_in(jaxpr)) == "tracefilter"
    if is_ours or jaxpr.effects or not nans.select_float_variables(plain.outvars):
        return False
    # A library writes a NaN for a bad argument with a `where`.
    if is_following or can_discard(jaxpr):
        return True
    return bool(nans.find_suspects(plain, lambda eqn: False, criteria))


class SingleCall(Attentive):
    """It never raises, since the next line may discard the NaN."""

    reads_results = True

    def __init__(self, jaxpr: AnyJaxpr, settings: Settings, criteria: Criteria) -> None:
        super().__init__(jaxpr, jaxpr, settings, criteria)
        # With each operation on its own, any NaN in a backward pass would be taken for a new one.
        self.sorter = Sorter(jaxpr, criteria, "forward", settings.compiler_options)

    def _read_flag(self, output: PyTree) -> int:
        """The results are tested after the call, so that it compiles as fast as it did."""
        results = [output] if isinstance(output, Array) else select_floats(jax.tree.leaves(output))
        for result in results:
            if _holds_one(result, self.criteria.infs):
                return NO_CHECK
        return 0

    def report(self, returned: Returned, inputs: Inputs) -> None:
        values = self.sorter.gather(inputs.values)
        marks = remembered.find_marks(values)
        has_one = self._read_flag(returned.results)
        if not (has_one or marks) or any(map(is_deleted, values)):
            return
        with surviving("following an eager NaN"), unguarded(), inputs.settings.in_mesh():
            if has_one and self._mark(select_floats(returned.results), values, marks):
                remembered.settle(marks)
            elif self.can_discard:
                self.settle_discarded(self.sorter, values)

    def _mark(self, results: Values, values: Values, marks: dict[int, Mark]) -> bool:
        """Mark the results whose NaNs are not just data, and say whether they come from `marks`."""
        infs, sorter = self.criteria.infs, self.sorter
        written = _find_nans_of_a_library(values)
        followed: Healed = {position: mark.mask for position, mark in marks.items()}
        data: dict[int, Array | None] = {}
        for position, is_bad in enumerate(survey(values, infs).some):
            if is_bad and position not in written and followed.get(position, True) is not None:
                data[position] = None

        masks: Sequence[Array | None] = [None] * len(results)
        if data or infs:  # Then only another run tells. JAX writes many an infinity on purpose.
            masks = sorter.mask_made(results, values, {**followed, **written}) or []
            if not masks:
                self._note_spoilt(results, values)
                return False
        is_inherited = bool(marks)
        if marks and data:
            is_inherited = sorter.mask_inherited(results, values, followed) is not None

        making: Making | None
        if is_inherited:
            making = marks[self._find_source(results, values, marks)].making
        else:
            making = self._remember(values, data)
        holders = survey(results, infs).some
        for result, mask, holds_one in zip(results, masks, holders, strict=True):
            if making and holds_one and (mask is None or mask.any()):
                remembered.add_mark(result, making, mask)
        return is_inherited

    def _find_source(self, results: Values, values: Values, marks: dict[int, Mark]) -> int:
        if len({mark.making.line[:2] for mark in marks.values()}) == 1:
            return next(iter(marks))
        masks = [mask_bad(x, self.criteria.infs) for x in results]
        return self.sorter.find_source(masks, values, {n: x.mask for n, x in marks.items()})

    def _note_spoilt(self, results: Values, values: Values) -> None:
        """Have a warning at the end, if gaps in the data have left nothing of a result."""
        if not any(survey(results, infs=False).only) or any(survey(values, infs=False).only):
            return
        computes = nans.find_suspects(jaxprs.opened(self.jaxpr)[0], lambda _: False, self.criteria)
        if computes and (line := self._locate(jaxprs.as_called_here(self.jaxpr))):
            text = f"A NaN in the data spoils the whole result of {self._name} on this line."
            WATCH.value.ledger.loose.setdefault(line[:2], text)

    def _remember(self, values: Values, data: Healed) -> Making | None:
        jaxpr = jaxprs.as_called_here(self.jaxpr)
        line = self._locate(jaxpr)
        if line is None or self._asks_to_fill():
            return None
        what = f"{'a NaN or an infinity' if self.criteria.infs else 'a NaN'} in {self._name}"
        if provenance.current_phase() == "backward":
            what += ", in its backward pass"
        function = ignoring.name_function_at(jaxpr, *line[:2])
        # The caller may yet change a NumPy array.
        kept = [x.copy() if isinstance(x, np.ndarray) else x for x in values]
        explain = functools.partial(self._explain, jaxpr, kept, data)
        return Making(WATCH.value.ledger, line, what, function, explain)

    def _locate(self, called_here: AnyJaxpr) -> stacks.Frame | None:
        """The user's line of this call, unless that is ignored or has a check already."""
        # In a backward pass, this has the stack of the line that is being differentiated.
        [call] = jaxprs.opened(called_here)[0].eqns
        ignored = self.criteria.ignored
        is_ignored = ignored.covers(call) or ignored.covers_caller()
        if is_ignored or provenance.is_strict(call) or WATCH.value is None:
            return None
        stack = stack_of(call)
        return stacks.innermost(stacks.to_own(stack) or stacks.to_own(stacks.current()) or stack)

    @property
    def _name(self) -> str:
        return provenance.name_of(self.jaxpr).lstrip("_")

    def _asks_to_fill(self) -> bool:
        if jax.lax.gather_p not in primitives_in(self.jaxpr):
            return False
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if not is_library(frame.f_code.co_filename):
                return not keywords_at(frame.f_code, frame.f_lasti).isdisjoint(nans.FILL_KEYWORDS)
        return False

    def _explain(self, jaxpr: AnyJaxpr, values: Values, data: Healed) -> Origin | None:
        if any(map(is_deleted, values)):
            return None
        args = self.sorter.heal(values, data)[len(self.sorter.consts) :]
        names = [name_operand("call")] * len(args)
        seconds = _config.explain_seconds()
        origin = find_origin(jaxpr, self.settings, args, names, stacks.current()[-1:], seconds)
        if not isinstance(origin, Origin) or origin.cause in ("input", "constant"):
            return None
        # That the bad operand was an operand of this call says nothing.
        facts = tuple(fact for fact in origin._facts if not isinstance(fact, FromArgument))
        return dataclasses.replace(origin, _facts=facts)


def _holds_one(result: Array, infs: bool) -> bool:
    """Whether it holds a NaN. On one CPU, NumPy tells that sooner than another program starts."""
    result.block_until_ready()
    try:
        values = np.asarray(memoryview(result))
    except NOT_IN_HOST_MEMORY:
        values = None
    if values is None or values.dtype.char not in "fd" or not values.size:
        with unguarded():
            return survey([result], infs).some[0]
    largest = values.max()
    if infs:
        return not (math.isfinite(largest) and math.isfinite(values.min()))
    return math.isnan(largest)


def _find_nans_of_a_library(values: Values) -> dict[int, None]:
    """The positions of the scalar NaNs that the library which is making this call has written."""
    codes = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not is_library(frame.f_code.co_filename):
            break
        codes.append(frame.f_code)
    if not nans.is_written_by_a_library(codes):
        return {}
    return {n: None for n, x in enumerate(values) if isinstance(x, float) and np.isnan(x)}
