"""A traced function, rewritten to return a flag, and what to do when the flag is set."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .. import _config
from .._checks.check import Site
from .._checks.failure import Failure, handle
from .._checks.reporting import nonfinite_elements
from .._checks.transport.collect import capturing
from .._checks.transport.flags import Flags, for_running
from .._checks.transport.outcome import Outcome, Sites, settle
from .._compat.calls.dispatch import CompileTime, Settings, is_on_cpu, read_flag, spans_processes
from .._compat.calls.flagged import Returned
from .._compat.calls.reviving import is_deleted
from .._compat.effects import CHECK_EFFECT, is_observable
from .._compat.lowering import replicated
from .._compat.provenance import current_phase
from .._compat.types import AnyJaxpr, Values
from .._frames.stack import Stack, current
from .._guard import log_fault, surviving
from .._libraries.layers import Name
from .._origin.explain import add_origin
from .._origin.replay.scope import Replayable
from .._report.errors import is_from_xla, is_out_of_memory, unwrap
from .._report.notes import COPY_DOES_NOT_FIT, NoOrigin, Note, Remark, brief
from .._report.report import Report, with_note
from .._trees.leaves import PyTree
from .._values.device import unguarded
from .both_passes import join_passes
from .donation.donated import Donated, select_stand_ins
from .donation.pairing import Pairs
from .donation.stand_ins import Outline, find_stand_ins
from .history.log import find_log
from .history.recalling import Measurements, add_history, find_blamed_state

_FEW_CHECKS = 16
_EVIDENCE = "evidence"  # the side result that holds the slots, if they capture


class Inputs(NamedTuple):
    """The flat arguments of one call, and how to name them and its results."""

    values: Values
    settings: Settings
    names: Callable[[], list[Name]]
    caller: Stack | None = None  # the stack of the call, if that has returned without waiting
    own_results: Callable[[Values], PyTree] = list  # the flat results as the user knows them
    residuals: Callable[[], set[int]] = set  # the results that only a backward pass will get
    measurements: Measurements | None = None  # if they are not those of the failed check
    finish: Callable[[Report], Report] = lambda report: report  # has the last word if it is raised


class Program:
    """Its flag is the number of a check that failed, or 0.

    With an `outline` of its arguments and its output, its calls are asked not to wait. Unless it
    `can_revive` a deleted array, it cannot hand a donated argument back. Its calls are counted
    with those of the other programs of `fn`.

    Attributes:
        waits: Whether a call must read its flag before it returns.
        spared: The inputs that its jit would donate, and must not, since they could not come back.
        depends_on_caller: Whether another caller of its jit may need another program.
        read: Waits for the flag of a call, and gives it.
        reads_results: Whether `read` takes the results, and finds the flag from them.
    """

    reads_results = False

    def __init__(
        self,
        jaxpr: AnyJaxpr,
        settings: Settings,
        outline: Outline | None = None,
        *,
        captures: bool = False,
        can_revive: bool = True,
        fn: object = None,
    ) -> None:
        self.waits = outline is None
        self.spared: Collection[int] = ()
        self.depends_on_caller = False
        self._donated: Donated | None = None
        self._stand_ins: Pairs = {}  # for a call that neither waits nor donates
        self._capturing: dict[tuple[int, Settings], Callable[..., Outcome]] = {}
        self._replayables: dict[Hashable, Replayable] = {}
        # What cannot be run a second time to gather the evidence gathers it from the start.
        has_effects = any(is_observable(x) for x in jaxpr.effects if x is not CHECK_EFFECT)
        self.flags = Flags(
            for_running(jaxpr),
            capture=captures or has_effects or bool(settings.donated),
            off_cpu="branch" if self.waits or has_effects else "skip",
            measures=not captures,
        )
        if settings.donated and self.flags.by_slot[0] and _config.restore() != "off":
            if can_revive:
                self._plan_restoring(settings, outline, has_effects)
            elif _config.restore() == "on":
                self._donate_nothing(settings)
        elif outline and not settings.donated and self.flags.by_slot[0]:
            stand_ins = find_stand_ins(self.flags.jaxpr, outline, ())
            self._stand_ins = stand_ins or {}
            # The arguments of `tracefilter.jit` are still the caller's, whatever it returns.
            self.waits = stand_ins is None and not outline.is_marked
        self.log = find_log(fn, self._describe_rows(), self._count_sizes())
        self.read: Callable[[Array], int] = self.log.read
        self._compiling = CompileTime()

    def _count_sizes(self) -> int:
        return sum(columns.width for columns in self.flags.columns.values())

    def _describe_rows(self) -> Hashable:
        """It is equal for two programs of a function whose sizes can stand in one table."""
        lines = tuple(site.check.stack[-1:] for site in self.flags.sites)
        return type(self).__name__, lines, tuple(self.flags.columns.items())

    def _plan_restoring(
        self, settings: Settings, outline: Outline | None, has_effects: bool
    ) -> None:
        jaxpr, stand_ins = self.flags.jaxpr, None
        try:
            if outline is not None:
                stand_ins = find_stand_ins(jaxpr, outline, settings.donated)
            # A call that only warns, or that has returned, does not give its inputs back.
            may_warn = len(self.flags.by_slot) > 1
            flags = Flags(
                jaxpr,
                capture=has_effects or may_warn or stand_ins is not None,
                inlines=True,
                off_cpu="branch" if stand_ins is None or has_effects else "skip",
                measures=True,
            )
            donated = Donated(flags, settings, stand_ins)
        except Exception:  # noqa: BLE001
            log_fault("rewriting a program to keep its donated arguments")
            return self._donate_nothing(settings)
        if donated.is_affordable or _config.restore() == "on":
            self.flags, self._donated = flags, donated
            self.spared, self.waits = donated.spared, stand_ins is None

    def _donate_nothing(self, settings: Settings) -> None:
        """It waits too, or its caller would replace the state with the results of a failed call."""
        self.spared, self.waits = settings.donated, True

    def donates(self, settings: Settings) -> bool:
        """Whether a call really gives up any of its arguments."""
        return bool(set(settings.donated) - set(self.spared))

    def run(self, args: Sequence[Array]) -> Returned:
        if self._donated:
            results, slots, sizes = self._donated.carry_out_measuring(args)
        else:
            results, slots, sizes = select_stand_ins(self.flags, self._stand_ins, args)
        flag = slots[0].number
        if slots[1:]:
            flag = jnp.where(flag > 0, flag, jnp.stack([slot.number for slot in slots]).max())
        sides = {}
        if self.flags.capture and self.flags.sites:
            sides[_EVIDENCE] = jax.tree.map(replicated, slots)
        return Returned(results, flag, sides, sizes)

    def raises(self, flag: int) -> bool:
        return flag in self.flags.by_slot[0]

    def returned_inputs(self, results: Values) -> dict[int, Array]:
        """The results of a call that `raises` which hold its inputs, by the inputs' positions."""
        return self._donated.returned_inputs(results) if self._donated else {}

    def report(self, returned: Returned, inputs: Inputs) -> None:
        """Raise, warn or stop in the debugger for a call whose flag is set."""
        flag = read_flag(returned.flag)
        site = self.flags.sites[flag - 1]
        if self.raises(flag):  # After a call that did not wait, the inputs stay deleted.
            values = list(inputs.values)
            for position, result in self.returned_inputs(returned.results).items():
                if is_deleted(values[position]):
                    values[position] = result
            inputs = inputs._replace(values=values)
        outcome = self._read_outcome(returned, inputs, flag)
        finish = functools.partial(self._finish_with_history, inputs)
        if isinstance(outcome, Note):
            failure = Failure(site, outcome, caller=inputs.caller)
            handle(failure, functools.partial(self._add_history, inputs))
        else:
            settle(outcome, finish, inputs.caller)

    def _read_outcome(self, returned: Returned, inputs: Inputs, flag: int) -> Outcome | Note:
        """The evidence of a failure, or why there is none."""
        try:
            was_gathered = self.flags.off_cpu != "skip" or is_on_cpu(returned.flag)
            if _EVIDENCE in returned.sides and was_gathered:
                outcome = Outcome(returned.sides[_EVIDENCE], Sites(self.flags.by_slot))
            elif any(map(is_deleted, inputs.values)):
                return Note(Remark.ARGUMENTS_GONE)
            else:
                outcome = self._rerun(inputs, flag)
            slot = outcome._slots[self.flags.slot_of(self.flags.sites[flag - 1])]
            return outcome if read_flag(slot.number) else Note(Remark.NOT_REPEATED)
        except Exception as error:  # noqa: BLE001
            log_fault("collecting the values of a failure")
            return Note(Remark.RERUN_RAISED, brief(error))

    def _finish_with_history(self, inputs: Inputs, site: Site, report: Report) -> Report:
        return inputs.finish(self._add_history(inputs, site, self._finish(inputs, site, report)))

    def _add_history(self, inputs: Inputs, site: Site, report: Report) -> Report:
        with surviving("recalling the earlier calls"), unguarded():
            names = inputs.names() if report.origin else []
            measurements = inputs.measurements or self._locate_sizes(site)
            jaxpr = measurements.jaxpr or self.flags.jaxpr
            state = find_blamed_state(report.origin, jaxpr, inputs.values, names)
            return add_history(report, measurements, state)
        return report

    def _locate_sizes(self, site: Site) -> Measurements:
        start = 0
        for number, columns in self.flags.columns.items():
            if self.flags.sites[number - 1].path == site.path:
                return Measurements(self.log, start, columns)
            start += columns.width
        return Measurements(self.log)

    def instead_of(self, error: Exception, inputs: Inputs | None) -> Exception:
        """The error of a check that failed before `error` cut the call short, or else `error`."""
        if is_out_of_memory(error):  # A second run would only ask for more.
            return self._with_advice_on_memory(error)
        if is_from_xla(error) and inputs is not None and self._can_run_alone(inputs):
            try:
                settle(self._rerun(inputs), functools.partial(self._finish, inputs))
            except Exception as earlier:  # noqa: BLE001  The second run may well end as the first.
                return unwrap(earlier) or unwrap(error) or error
        return unwrap(error) or error

    def _can_run_alone(self, inputs: Inputs) -> bool:
        """Whether to run it again after an error, which other processes may not have had."""
        if self.flags.capture or not self.flags.sites or any(map(is_deleted, inputs.values)):
            return False
        return not spans_processes(self.flags.jaxpr, inputs.values, inputs.settings)

    def _with_advice_on_memory(self, error: Exception) -> Exception:
        if self._donated is None or self._donated.is_affordable:
            return error
        advice = COPY_DOES_NOT_FIT.format(self._donated.copied_bytes)
        advised = type(error)(f"{error}\n{advice}")
        advised.__suppress_context__ = True
        return advised

    def _rerun(self, inputs: Inputs, flag: int = 0) -> Outcome:
        """Evidence is slow to compile, so among many checks only the failed one gathers it."""
        if not flag or len(self.flags.by_slot[0]) <= _FEW_CHECKS:
            return self._capture(inputs, only=0)
        outcome = self._capture(inputs, only=flag)
        # The flag names some check that failed. In a loop or on a shard, another may come first.
        first = read_flag(outcome._slots[0].number)
        return outcome if first in (0, flag) else self._capture(inputs, only=first)

    def _capture(self, inputs: Inputs, only: int) -> Outcome:
        key = only, inputs.settings
        if key not in self._capturing:
            self._capturing[key] = inputs.settings.jit(capturing(self.flags.jaxpr, only))
        with unguarded(), inputs.settings.in_mesh():
            return self._capturing[key](*inputs.values)

    def _finish(self, inputs: Inputs, site: Site, report: Report) -> Report:
        settings = inputs.settings
        if not any(map(is_deleted, inputs.values)):
            return self._add_origin(inputs, site, report)
        lost = self._donated is None and self.donates(settings)
        if nonfinite_elements(report):
            return with_note(report, Note(NoOrigin.DONATED if lost else NoOrigin.DELETED))
        return with_note(report, Note(Remark.DONATED)) if lost else report

    def count_seconds_to_explain(self) -> float:
        return _config.explain_seconds(self._compiling.seconds)

    def _add_origin(self, inputs: Inputs, site: Site, report: Report) -> Report:
        settings, seconds, both = inputs.settings, self.count_seconds_to_explain(), None
        if nonfinite_elements(report) and seconds:
            with surviving("joining the two passes of a derivative"):
                both = join_passes(self.flags.jaxpr, site, inputs.values)
        if both is None:
            key = settings, current_phase()
            program = self._replayables.setdefault(key, Replayable(self.flags.jaxpr, *key))
            call = inputs.values, inputs.names, inputs.caller
            return add_origin(report, site, program, *call, seconds)

        def names() -> list[Name]:
            return [*inputs.names(), *both.forward_names]

        joined = Replayable(both.jaxpr, settings)
        program = self._replayables.setdefault((settings, both.key), joined)
        # Its equations have the whole stack of the forward pass, so no user's frame is the caller.
        return add_origin(report, both.site, program, both.args, names, current()[-1:], seconds)
