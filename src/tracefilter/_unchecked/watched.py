"""A compiled function whose results are watched for NaN.

A call only tests whether its results are finite. If they hold a NaN, `sorting.py` finds where it
comes from, and an ordinary check on the NaNs that count gives the report. So a function that passes
NaNs on costs a second run, and no replay.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._calls.donation.stand_ins import Outline
from .._calls.history.recalling import Measurements
from .._calls.program import Inputs, Program
from .._checks.device.sizes import any_nonfinite_size, measure
from .._checks.transport.flags import Columns, for_running
from .._frames import stack as stacks
from .._guard import surviving
from .._interpret.walk import walk
from .._jax import jaxprs, provenance, refs, splicing
from .._jax.calls.dispatch import Settings, read_flag
from .._jax.calls.flagged import Returned
from .._jax.calls.modes import WATCH
from .._jax.effects import has_hidden_state
from .._jax.primitives import io_callback_p
from .._jax.types import AnyJaxpr, Rule, Values
from .._libraries import error_if
from .._libraries.jits import Labelled
from .._libraries.layers import CLOSED_OVER, Name
from .._origin import rewrites
from .._origin.explain import find_origin
from .._report.errors import CheckError
from .._report.notes import NoOrigin, Note, Remark
from .._report.report import Report, with_note
from .._trees.leaves import PyTree, is_inexact, is_ref
from .._values.device import unguarded
from .._values.text import short_path
from . import ignoring, remembered, spoiling
from .attentive import NO_CHECK, Attentive
from .inserting import add_checks, drop_ignored_checks
from .nans import Criteria, may_write_a_nan
from .remembered import Making, Mark
from .sorting import Sorter, mask_bad, select_floats, survey
from .verdicts import check_marked, list_paths, report_marked

_NONFINITE = "nonfinite"  # the side result that says whether any result is not finite
_OLD_REFS = "old refs"  # the side result with what its Refs held before the call


class _Call(NamedTuple):
    """One call whose results hold a NaN, as if its Refs were arguments and results."""

    inputs: Inputs
    results: Values
    counted: Values  # its floating-point results, with zeros for those that do not count

    @property
    def output(self) -> PyTree:
        return self.inputs.own_results(self.results)


class Watched(Attentive):
    """A call also needs attention if a result, or a Ref that it may write, is not finite."""

    def __init__(
        self,
        jaxpr: AnyJaxpr,
        settings: Settings,
        outline: Outline | None,
        fn: object,
        criteria: Criteria,
        is_strict: bool,
    ) -> None:
        checked = jaxpr = for_running(jaxpr)
        if is_strict:
            checked = add_checks(jaxpr, criteria)
        self._phase = provenance.current_phase()
        self._consts = jaxprs.opened(jaxpr)[1]
        self._refs = refs.find_written(jaxpr)  # by position, among its constants and its inputs
        super().__init__(
            jaxpr, drop_ignored_checks(checked, criteria), settings, criteria, outline, fn
        )
        self._name = provenance.name_of(jaxpr)
        self._what = f"the result of {self._name}"
        self._checked: tuple[Program, Rule] | None = None

    def _list_dtypes(self) -> tuple[Any, ...]:
        """Those of its results and its Refs."""
        given = [*map(jax.typeof, self._consts), *self.jaxpr.in_avals]
        avals = [*self.jaxpr.out_avals, *(given[position] for position in self._refs)]
        return tuple(getattr(aval, "dtype", int) for aval in avals)

    def _count_sizes(self) -> int:
        return super()._count_sizes() + sum(map(is_inexact, self._list_dtypes()))

    def _describe_rows(self) -> Hashable:
        return super()._describe_rows(), self._list_dtypes()

    def _pick_refs(self, args: Sequence[Array]) -> Values:
        given = [*self._consts, *args]
        return [given[position] for position in self._refs]

    def run(self, args: Sequence[Array]) -> Returned:
        old = [ref[...] for ref in self._pick_refs(args)]
        results, flag, sides, of_checks = super().run(args)
        floats = select_floats([*results, *(ref[...] for ref in self._pick_refs(args))])
        sizes = measure(list(map(jaxprs.in_device_memory, floats)))
        nonfinite = any_nonfinite_size(sizes)
        flag = jnp.where(nonfinite & (flag == 0), NO_CHECK, flag)
        sides |= {_NONFINITE: nonfinite.astype(jnp.int32), _OLD_REFS: old}
        return Returned(results, flag, sides, [*of_checks, sizes])

    def report(self, returned: Returned, inputs: Inputs) -> None:
        inputs = inputs._replace(values=list(map(_as_value, inputs.values)))
        flag = read_flag(returned.flag)
        if flag > 0:
            is_inserted = self.flags.sites[flag - 1].check.is_inserted
            finish = self._suggest_function if is_inserted else inputs.finish
            super().report(returned, inputs._replace(finish=finish))  # It returns if it only warns.
        is_nonfinite = read_flag(returned.sides[_NONFINITE])
        if is_nonfinite and not self._is_ignored():
            old = returned.sides[_OLD_REFS]
            try:
                self._look_into(returned.results, inputs, old)
            except CheckError:
                for ref, value in zip(self._pick_refs(inputs.values), old, strict=True):
                    ref[...] = value
                raise
        if is_nonfinite or self.can_discard:
            remembered.settle(remembered.find_marks([*self._consts, *inputs.values]))

    def _is_ignored(self) -> bool:
        ignored = self.criteria.ignored
        return bool(ignored) and (ignored.covers_program(self.jaxpr) or ignored.covers_caller())

    def _look_into(self, results: Values, inputs: Inputs, old_refs: Values) -> None:
        """Raise or warn for results that are not finite, if that is called for."""
        speak: Callable[[], None] | None = None
        with surviving("telling made NaNs from the others"), unguarded(), inputs.settings.in_mesh():
            call = self._describe_call(results, inputs, old_refs)
            if not any(survey(call.counted, self.criteria.infs).some):
                return
            speak = functools.partial(self._report_unsorted, call)
            if self._sorter:
                speak = self._choose_words(call, self._sorter)
        if speak:
            speak()

    def _describe_call(self, results: Values, inputs: Inputs, old_refs: Values) -> _Call:
        # A NaN that is saved for the backward pass counts there, and only if it reaches a gradient.
        uncounted = inputs.residuals()
        if self._has_refs:
            results = [*results, *(ref[...] for ref in self._pick_refs(inputs.values))]
            inputs = self._pass_refs_by_value(inputs, old_refs)
        positions = [n for n, result in enumerate(results) if select_floats([result])]
        if self.criteria.ignored.patterns:
            for position, path in zip(positions, list_paths(inputs.own_results(results))):  # noqa: B905
                if self.criteria.ignored.covers_path(path):
                    uncounted.add(position)
        counted = [jnp.zeros_like(results[n]) if n in uncounted else results[n] for n in positions]
        return _Call(inputs, results, counted)

    def _pass_refs_by_value(self, inputs: Inputs, old_refs: Values) -> Inputs:
        """The inputs of `_pure`."""
        values = [x[...] if is_ref(x) else x for x in [*self._consts, *inputs.values]]
        for position, old in zip(self._refs, old_refs, strict=True):
            values[position] = old
        names = [*[CLOSED_OVER] * len(self._consts), *inputs.names()]

        def own_results(results: Values) -> PyTree:
            count = len(self.jaxpr.out_avals)
            own = jax.tree.leaves_with_path(inputs.own_results(results[:count]))
            root = "result" if self._refs else ""
            paths = [root + jax.tree_util.keystr(path) for path, _ in own]
            paths += [names[n].path if names[n].is_argument else "a Ref" for n in self._refs]
            return Labelled(tuple(paths), [*(leaf for _, leaf in own), *results[count:]])

        settings = Settings(compiler_options=inputs.settings.compiler_options)
        return Inputs(values, settings, lambda: names, inputs.caller, own_results)

    @functools.cached_property
    def _has_refs(self) -> bool:
        return any(map(has_hidden_state, self.jaxpr.effects))

    @functools.cached_property
    def _may_write_a_nan(self) -> bool:
        return may_write_a_nan(self.jaxpr)

    @functools.cached_property
    def _pure(self) -> AnyJaxpr:
        return refs.discharge(self.jaxpr) if self._has_refs else self.jaxpr

    @functools.cached_property
    def _sorter(self) -> Sorter | None:
        """`None` if the program must not run again, as when it reads from an `io_callback`."""
        for *_, at in walk(self.jaxpr, lambda eqn: eqn.effects):
            if at.eqn.primitive is io_callback_p and at.eqn.outvars:
                return None
        if any(map(has_hidden_state, self._pure.effects)):
            return None
        return self.make_sorter(self._pure, self._phase)

    def _choose_words(self, call: _Call, sorter: Sorter) -> Callable[[], None] | None:
        """The function that raises or warns, which must not run where our faults are swallowed."""
        values = sorter.gather(call.inputs.values)
        counted = sorter.clear_ignored(call.counted, values)
        marks = remembered.find_marks(values)
        healed = {position: mark.mask for position, mark in marks.items()}
        if marks and (masks := sorter.mask_inherited(counted, values, healed)):
            mark = marks[sorter.find_source(masks, values, healed)]
            return self._follow(call, mark, masks)
        if masks := sorter.mask_made(counted, values, healed):
            program, run = self._checking(call.inputs, masks)
            failed = run(*call.inputs.values, *masks)
            return functools.partial(self._report_made, call, masks, program, failed)
        return self._choose_warning(call, sorter, counted, values) if WATCH.value else None

    def _choose_warning(
        self, call: _Call, sorter: Sorter, counted: Values, values: Values
    ) -> Callable[[], None] | None:
        """For NaNs that the program did not make."""
        watch, given = WATCH.value, survey(values, infs=False)
        if not any(given.some):
            if self._may_write_a_nan or not any(survey(counted, infs=False).some):
                return None
            text = f"There is a NaN in {self._what}, and no line was found that made it."
            return functools.partial(watch.warn_once, self._name, text)
        spoilt = spoiling.find(sorter, counted, values, given, watch.seen_spoilt[self])
        if spoilt is None:
            return None
        names = [*[CLOSED_OVER] * len(sorter.consts), *call.inputs.names()]
        text = spoiling.word(spoilt, names, list_paths(call.output), self._name)
        return functools.partial(watch.warn_once, (self._name, names[spoilt.source]), text)

    def _follow(self, call: _Call, mark: Mark, masks: Values) -> Callable[[], None] | None:
        """For NaNs that were made outside any jit."""
        if not mark.is_inside_a_library:
            finish = functools.partial(self._blame, mark.making)
            return functools.partial(report_marked, call.output, masks, self._what, finish)
        for result, mask in zip(select_floats(call.results), masks, strict=True):
            if mask.any():  # The library that made them may yet discard them.
                remembered.add_mark(result, mark.making, mask)
        return None

    def _blame(self, making: Making, report: Report) -> Report:
        making.note_told()
        origin = None
        with surviving("explaining a NaN from outside any jit"), unguarded():
            origin = making.explain()
        if origin:
            report = with_note(dataclasses.replace(report, origin=origin), Note(Remark.EARLIER))
        else:
            place = f"{short_path(making.line.filename)}:{making.line.lineno}"
            report = with_note(report, Note(Remark.EARLIER_AT, place))
        return self._suggest_paths(report)

    def _checking(self, inputs: Inputs, masks: Values) -> tuple[Program, Rule]:
        """The program, with a check on the marked elements of its results."""

        def check(results: Values, masks: Values) -> None:
            check_marked(inputs.own_results(results), masks, self._what)

        if self._checked is None:
            jaxpr = splicing.ending_in(rewrites.silenced(self._pure), check, masks)
            program = Program(jaxpr, Settings(), captures=True)
            options = dict(self.settings.compiler_options)
            run = jax.jit(lambda *args: program.run(args), compiler_options=options)
            self._checked = program, run
        return self._checked

    def _report_made(self, call: _Call, masks: Values, program: Program, failed: Returned) -> None:
        inputs = call.inputs

        def names() -> list[Name]:
            return [*inputs.names(), *[Name("a mask", is_argument=False)] * len(masks)]

        columns = Columns(tuple(list_paths(call.output)), ())
        with_masks = Inputs(
            [*inputs.values, *masks],
            Settings(compiler_options=inputs.settings.compiler_options),
            names,
            inputs.caller,
            measurements=Measurements(self.log, super()._count_sizes(), columns, self._pure),
            finish=self._suggest_paths,
        )
        program.report(failed, with_masks)

    def _report_unsorted(self, call: _Call) -> None:
        with unguarded():
            given = survey([*self._consts, *call.inputs.values], self.criteria.infs)
            masks = [mask_bad(x, self.criteria.infs) for x in call.counted]
        eqns = [at.eqn for *_, at in walk(self.jaxpr, bool)]
        may_be_data = any(given.some) or self._may_write_a_nan
        # In a gradient any NaN counts, and the forward pass has left its residuals to us.
        may_pass_it_on = self._phase != "backward" and may_be_data
        if may_pass_it_on or any(map(self.criteria.ignored.covers, eqns)):
            return stacks.warn_at_users_line(
                f"There is a NaN in {self._what}, which may have come from its inputs, its "
                "constants or an ignored function. With an io_callback or a like effect it cannot "
                "be run again, to see whether it only passed that on."
            )

        def finish(report: Report) -> Report:
            return self._suggest_paths(with_note(report, Note(NoOrigin.NO_SECOND_RUN)))

        report_marked(call.output, masks, self._what, finish)

    def _suggest_paths(self, report: Report) -> Report:
        patterns = ignoring.choose_paths([leaf.path for leaf in report.leaves])
        origin = report.origin
        maker = origin and ignoring.name_function_at(self.jaxpr, origin.filename, origin.lineno)
        return with_note(report, ignoring.suggest(patterns or [maker or self._name]))

    def _suggest_function(self, report: Report) -> Report:
        name = ignoring.name_function_at(self.jaxpr, report.filename, report.lineno)
        return with_note(report, ignoring.suggest([name or self._name]))

    def instead_of(self, error: Exception, inputs: Inputs | None) -> Exception:
        """A failed `eqx.error_if` stays the error that it is, and is told its origin."""
        error = super().instead_of(error, inputs)
        if inputs is not None and error_if.read_failure(error):
            with surviving("finding the origin of a failed error_if"):
                jaxpr = rewrites.with_error_ifs_as_checks(rewrites.silenced(self.jaxpr))
                values, seconds = inputs.values, self.count_seconds_to_explain()
                call = list(map(_as_value, values)), inputs.names(), stacks.current()
                if origin := find_origin(jaxpr, inputs.settings, *call, seconds):
                    error_if.add_origin(error, str(origin))
        return error


def _as_value(x: Array) -> Array:
    """A jit takes a `ShapeDtypeStruct` for an argument that it does not read."""
    return jnp.zeros_like(x) if isinstance(x, jax.ShapeDtypeStruct) else x
