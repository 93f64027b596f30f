"""A program that hands its donated arguments back when a check fails."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._checks.device.slots import Slot
from ..._checks.transport.flags import Flags, Measured
from ..._compat import jaxprs
from ..._compat.calls.dispatch import Settings
from ..._compat.types import Values
from ..._trees.leaves import is_inexact, is_numeric
from ..packing import Packing, Returned
from .pairing import Pairs, find_spared, is_bulky, pair_up, total_bytes
from .restoring import Restoring

# The part of the donated bytes that `auto` may hold twice. It leaves room for batch statistics.
_AFFORDABLE = 0.25


class Donated:
    """`flags.carry_out`, but the results of a failed call are the inputs that they replace.

    If the call waits, nobody sees those results, so any pairing will do. If it does not, they must
    be the `successors`.

    Attributes:
        pairs: The input that each of those results holds.
        spared: The inputs that no result carries out, which therefore must not be donated.
        copied_bytes: How much of the state is in memory twice, for the sake of handing it back.
    """

    def __init__(self, flags: Flags, settings: Settings, successors: Pairs | None) -> None:
        def run(args: Sequence[Array]) -> Returned:
            results, (first, *warnings), sizes = flags.carry_out_measuring(args)
            # The number in the first slot is the flag, and must be one result and not two.
            sides = {"evidence": first[1:], "warnings": warnings, "sizes": sizes}
            return Returned(results, first.number, sides)

        self._flags = flags
        self._packing = Packing(flags.jaxpr, run)
        jaxpr, count = self._packing.jaxpr, len(flags.jaxpr.out_avals)
        # JAX does not donate an input that nothing reads.
        used = jaxprs.used_inputs(jaxpr)
        donated = [i for i in settings.donated if used[i] or settings.keep_unused]

        # A check that only warns must still be heard if it stands before one that raises.
        positions = _slots_of(self._packing.unpack(range(len(jaxpr.out_avals))))
        needed = []
        for slot, sites in zip(positions, flags.by_slot, strict=True):
            if min(sites) <= max(flags.by_slot[0]):
                needed += jax.tree.leaves(slot)
        self._restoring = Restoring(jaxpr, count, needed)
        if successors is None:
            self.pairs = pair_up(jaxpr, count, donated, self._restoring.early)
        else:
            self.pairs = successors
        self._restoring.restore(self.pairs)

        spared, forgone = find_spared(jaxpr, count, donated, self.pairs)
        # Dead code in the loop of one trip can make JAX take an input for used after all.
        unused = set(settings.donated) - set(donated) - set(self.pairs.values())
        self.spared = {*spared, *unused}
        self.copied_bytes = total_bytes(filter(is_bulky, self._restoring.copies() + forgone))
        allowance = _AFFORDABLE * total_bytes(jaxpr.in_avals[i] for i in donated)
        self.is_affordable = self.copied_bytes <= allowance

    def carry_out_measuring(self, args: Sequence[Array]) -> Measured:
        if self._flags.off_cpu != "skip":
            return self._in_a_loop(args)
        # The test of a loop would make the host wait for a GPU, where a select costs no copy.
        selecting = functools.partial(select_old_values, self._flags, self.pairs)
        found: Measured = lax.platform_dependent(list(args), cpu=self._in_a_loop, default=selecting)
        return found

    def _in_a_loop(self, args: Sequence[Array]) -> Measured:
        returned = self._packing.unpack(self._restoring.carry_out(args))
        return returned.results, _slots_of(returned), returned.sides["sizes"]


def select_old_values(flags: Flags, pairs: Pairs, args: Sequence[Array]) -> Measured:
    """Run the whole program, and then choose the old value for each paired result if it failed."""
    results, slots, sizes = flags.carry_out_measuring(args)
    for result, source in pairs.items():
        if results[result] is not args[source]:
            aval = flags.jaxpr.out_avals[result]
            old = jaxprs.as_type(aval, args[source])
            results[result] = jaxprs.as_type(
                aval, jnp.where(slots[0].number > 0, old, results[result])
            )
    return results, slots, sizes


def blank_others(results: Values, pairs: Pairs, failed: Array) -> Values:
    """Turn the results that are not paired into NaN if the call has `failed`, or else into zero."""
    blanked = list(results)
    for position, result in enumerate(results):
        aval = jax.typeof(result)
        if position not in pairs and is_numeric(aval.dtype):
            blank = lax.full_like(result, jnp.nan if is_inexact(aval.dtype) else 0)
            blanked[position] = jaxprs.as_type(aval, lax.select(failed, blank, result))
    return blanked


def _slots_of(returned: Returned) -> list[Slot]:
    return [Slot(returned.flag, *returned.sides["evidence"]), *returned.sides["warnings"]]
