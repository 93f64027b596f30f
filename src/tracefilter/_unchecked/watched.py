"""A program whose results are watched for NaN.

A call only tests whether its results are finite. If they hold a NaN, the program runs once more
with the NaNs that it makes healed. Those that are then gone were its own, and an ordinary check on
them gives the report. So a function that passes NaNs on costs a second run, and no replay.
"""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from .. import _config
from .._calls.donation.stand_ins import Outline
from .._calls.history.recalling import Measurements
from .._calls.program import Inputs, Program
from .._checks.device.fusion import either
from .._checks.device.sizes import any_nonfinite_size, measure
from .._checks.request import Request, apply
from .._checks.transport.flags import Columns, for_running
from .._frames.registry import is_jaxs
from .._guard import surviving
from .._interpret.walk import inside_out, stack_of, walk
from .._jax import jaxprs, provenance, splicing
from .._jax.calls.dispatch import Settings, read_flag
from .._jax.calls.flagged import Returned
from .._jax.calls.modes import STRICT
from .._jax.effects import has_hidden_state
from .._jax.primitives import io_callback_p
from .._jax.types import AnyJaxpr, Rule, Values
from .._libraries.layers import Name
from .._origin import rewrites
from .._origin.replay.running import REPLAY
from .._trees.leaves import PyTree, is_array, is_inexact, is_ref
from .._values.device import unguarded
from .inserting import add_checks, heal_nans
from .nans import names_a_nan

_NONFINITE = "nonfinite"  # the side result that says whether any result is not finite
_NO_CHECK = -1  # the flag of a call in which that is so, and no check has failed


class WatchForNans:
    """The `Watcher` of `_calls/planning.py`.

    Attributes:
        calls_seen: It grows with the first call of each watched function in each watch.
    """

    def __init__(self) -> None:
        self.calls_seen = 0

    def read_options(self) -> Hashable:
        return STRICT.value, _config.on_error()

    def is_for(self, jaxpr: AnyJaxpr) -> bool:
        return _config.on_error() not in ("off", "nan") and _is_the_users(jaxpr)

    def make_program(
        self, jaxpr: AnyJaxpr, settings: Settings, outline: Outline | None, fn: object
    ) -> Program | None:
        return Watched(jaxpr, settings, outline, fn) if self.is_for(jaxpr) else None

    def note_a_call(self) -> None:
        self.calls_seen += 1


def _is_the_users(jaxpr: AnyJaxpr) -> bool:
    """Whether it is more than one call of a function of JAX's."""
    plain, _ = jaxprs.opened(jaxpr)
    if not is_jaxs(provenance.defined_in(jaxpr)):
        return bool(plain.eqns)
    if any(provenance.phase_of(eqn, "forward") == "backward" for eqn in plain.eqns):
        return True  # The user has compiled the gradient of one.
    for body in inside_out(plain)[:-1]:  # A loop of JAX's may run a body of the user's.
        for eqn in body.eqns:
            if not all(is_jaxs(frame.filename) for frame in stack_of(eqn)):
                return True
    return False


class Watched(Program):
    """A call also needs attention if a result is not finite."""

    def __init__(
        self, jaxpr: AnyJaxpr, settings: Settings, outline: Outline | None, fn: object
    ) -> None:
        self._jaxpr, self._phase = for_running(jaxpr), provenance.current_phase()
        checked = add_checks(self._jaxpr) if STRICT.value else self._jaxpr
        super().__init__(checked, settings._replace(donated=()), outline, fn=fn)
        if settings.donated:
            # The new state is checked, so handing the old one back would take a second copy anyway.
            self._donate_nothing(settings)
        self._options = dict(settings.compiler_options)
        self._mode, self._what = _config.on_error(), f"the result of {provenance.name_of(jaxpr)}"
        self._checked: tuple[Program, Rule] | None = None

    def _count_sizes(self) -> int:
        avals = [x for x in self._jaxpr.out_avals if isinstance(x, jax.core.ShapedArray)]
        return super()._count_sizes() + sum(is_inexact(aval.dtype) for aval in avals)

    def _describe_rows(self) -> Hashable:
        dtypes = tuple(getattr(aval, "dtype", None) for aval in self._jaxpr.out_avals)
        return super()._describe_rows(), dtypes

    def run(self, args: Sequence[Array]) -> Returned:
        results, flag, sides, of_checks = super().run(args)
        sizes = measure(_floats(results))
        nonfinite = any_nonfinite_size(sizes)
        flag = jnp.where(nonfinite & (flag == 0), _NO_CHECK, flag)
        sides |= {_NONFINITE: nonfinite.astype(jnp.int32)}
        return Returned(results, flag, sides, [*of_checks, sizes])

    def report(self, returned: Returned, inputs: Inputs) -> None:
        if read_flag(returned.flag) != _NO_CHECK:
            super().report(returned, inputs)  # This returns if the check only warns.
        if read_flag(returned.sides[_NONFINITE]) and _hold_a_nan(_floats(returned.results)):
            results = _clear_residuals(returned.results, inputs)
            if results is returned.results or _hold_a_nan(_floats(results)):
                self._report_made_nans(results, inputs)

    def _report_made_nans(self, results: Values, inputs: Inputs) -> None:
        failed = None
        with surviving("telling made NaNs from the others"), unguarded():
            if self._can_rerun:
                masks, found = self._compare(_floats(results), *inputs.values)
                if not read_flag(found):
                    return
                args = [*inputs.values, *masks]
                program, run = self._checking(inputs, masks)
                failed = run(*args)
        if failed is None:
            return self._without_rerun(inputs, results)

        def names() -> list[Name]:
            return [*inputs.names(), *[Name("a mask", is_argument=False)] * len(masks)]

        settings = Settings(compiler_options=inputs.settings.compiler_options)
        measurements = self._locate_results(inputs.own_results(results))
        program.report(
            failed, Inputs(args, settings, names, inputs.caller, measurements=measurements)
        )

    def _locate_results(self, output: PyTree) -> Measurements:
        keyed = jax.tree.leaves_with_path(output)
        paths = tuple(jax.tree_util.keystr(path) for path, x in keyed if _floats([x]))
        return Measurements(self.log, super()._count_sizes(), Columns(paths, ()), self._jaxpr)

    @functools.cached_property
    def _can_rerun(self) -> bool:
        """Not if it has a Ref, or reads values from an `io_callback`."""
        for *_, at in walk(self._jaxpr, lambda eqn: eqn.effects):
            if at.eqn.primitive is io_callback_p and at.eqn.outvars:
                return False
        return not any(map(has_hidden_state, self._jaxpr.effects))

    def _without_rerun(self, inputs: Inputs, results: Values) -> None:
        given = _floats([x[...] if is_ref(x) else x for x in inputs.values])
        eqns = (at.eqn for *_, at in walk(self._jaxpr, bool))
        # In a gradient any NaN counts, and the forward pass has left its residuals to us.
        may_pass_it_on = self._phase != "backward"
        if may_pass_it_on and (_hold_a_nan(given) or any(map(names_a_nan, eqns))):
            text = (
                f"There is a NaN in {self._what}, and one in its inputs, its constants or a Ref "
                "that it may have written. With a Ref or an io_callback it cannot be run again, "
                "to see whether it only passed that on."
            )
            return warnings.warn(text, RuntimeWarning, stacklevel=2)
        self._check(inputs.own_results(results), [x != x for x in _floats(results)])

    @functools.cached_property
    def _compare(self) -> Callable[..., tuple[Values, Array]]:
        """Marks the NaNs of the results that are not merely passed on, and says if any are."""
        jaxpr = heal_nans(self._jaxpr, self._phase)

        def compare(results: Values, *args: Array) -> tuple[Values, Array]:
            pairs = zip(results, _floats(REPLAY.run(jaxpr, args)[0]), strict=True)
            masks = [jnp.isnan(real) & ~jnp.isnan(other) for real, other in pairs]
            return masks, either([x.any() for x in masks]).astype(jnp.int32)

        return jax.jit(compare, compiler_options=self._options)

    def _checking(self, inputs: Inputs, masks: Values) -> tuple[Program, Rule]:
        """The program, with a check on the marked elements of its results."""

        def check(results: Values, masks: Values) -> None:
            self._check(inputs.own_results(results), masks)

        if self._checked is None:
            jaxpr = splicing.ending_in(rewrites.silenced(self._jaxpr), check, masks)
            program = Program(jaxpr, Settings(), captures=True)
            run = jax.jit(lambda *args: program.run(args), compiler_options=self._options)
            self._checked = program, run
        return self._checked

    def _check(self, output: PyTree, masks: Values) -> None:
        given = iter(masks)
        pred = jax.tree.map(lambda x: next(given) if _floats([x]) else False, output)
        apply(Request(pred, None, None, None, self._what, self._mode, False, None, ()), output)


def _clear_residuals(results: Values, inputs: Inputs) -> Values:
    """A NaN that is saved for the backward pass counts there, and only if it reaches a gradient."""
    with surviving("finding the residuals of a forward pass"), unguarded():
        if residuals := inputs.residuals():
            cleared = list(results)
            for position in residuals:
                if _floats([results[position]]):
                    cleared[position] = jnp.zeros_like(results[position])
            return cleared
    return results


def _floats(values: Sequence[object]) -> Values:
    return [x for x in values if is_array(x) and is_inexact(x.dtype)]


def _hold_a_nan(arrays: Values) -> bool:
    with unguarded():
        return bool(read_flag(_any_nan(arrays)))


@jax.jit
def _any_nan(arrays: Values) -> Array:
    return either([jnp.isnan(x).any() for x in arrays]).astype(jnp.int32)
