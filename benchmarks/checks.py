"""What a passing check costs: in each call, in the first call, and in memory."""

import statistics
import sys

import jax
import jax.numpy as jnp
import numpy as np
from timing import interleaved, once, print_table, ratio
from workloads import TRAINING, WAYS, WORKLOADS, ours

import tracefilter

DONATING = {
    "unchecked, donating": (lambda tree: tree, lambda fn: jax.jit(fn, donate_argnums=0)),
    "`jax.jit`, donating": (ours(), lambda fn: jax.jit(fn, donate_argnums=0)),
    "`tracefilter.jit`, donating": (ours(), lambda fn: tracefilter.jit(fn, donate_argnums=0)),
}
FED_BACK = {
    "unchecked, fed back": WAYS["unchecked"],
    "`jax.jit`, fed its result": WAYS["`jax.jit`"],
}


def caller(workload, way, feeds_back=False):
    check, compile_ = way
    fn, (first, *rest) = workload(check)
    fn, state = compile_(fn), [first]
    if jax.tree.structure(first).num_nodes == 1:
        block = lambda x: x.block_until_ready()  # noqa: E731
    else:
        block = jax.block_until_ready
    if not feeds_back:
        return lambda: block(fn(first, *rest))

    def call():
        state[0] = block(fn(state[0], *rest))

    return call


def steady(names):
    columns = {}
    for name in names:
        candidates = {way: caller(WORKLOADS[name], WAYS[way]) for way in WAYS}
        # Fed its own output, x*2+1 would overflow.
        stable = WORKLOADS[name] if name not in ("tiny", "big") else halving(WORKLOADS[name])
        candidates |= {way: caller(stable, DONATING[way], feeds_back=True) for way in DONATING}
        candidates |= {way: caller(stable, FED_BACK[way], feeds_back=True) for way in FED_BACK}
        samples = interleaved(candidates, rounds=41)
        columns[name] = {way: ratio(samples, way, "unchecked") for way in list(WAYS)[1:]}
        for base, *checked in DONATING, FED_BACK:
            columns[name] |= {way: ratio(samples, way, base) for way in checked}
        columns[name]["unchecked, µs"] = round(statistics.median(samples["unchecked"]) * 1e6)
    rows = [[way, *(columns[name][way] for name in names)] for way in columns[names[0]]]
    print_table("A passing call, over the unchecked program", ["", *names], rows)


def training():
    base, *checked = DONATING
    rows = []
    for name, workload in TRAINING.items():
        candidates = {way: caller(workload, DONATING[way], feeds_back=True) for way in DONATING}
        samples = interleaved(candidates, rounds=101)
        added = temporaries(workload, checked[-1]) - temporaries(workload, base)
        gradients = sum(x.nbytes for x in jax.tree.leaves(workload(None)[1][0][0]))
        rows.append([name, *(ratio(samples, way, base) for way in checked), added / gradients])
    header = ["", *checked, "Added memory, over the gradients'"]
    print_table("An Adam step with donated state, over the unchecked step", header, rows)


def temporaries(workload, way):
    check, compile_ = (WAYS | DONATING)[way]
    fn, args = workload(check)
    return compile_(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def gradient_outside():
    data, w = np.ones((18_000, 1024), "float32"), jnp.full(1024, 1e-3)

    def build(check):
        gradient = jax.grad(jax.jit(lambda w, data: check(jnp.tanh(data[:8] @ w).sum())))
        return lambda: gradient(w, data).block_until_ready()

    samples = interleaved({"unchecked": build(lambda x: x), "checked": build(ours())}, rounds=41)
    rows = [["`jax.jit`", ratio(samples, "checked", "unchecked")]]
    print_table("grad of a jit with a 73 MB NumPy argument, over the unchecked one", ["", ""], rows)


def halving(workload):
    return lambda check: (lambda x: check(x * 0.5) + 1, workload(check)[1])


def many_leaves(count):
    def build(check):
        leaves = [jnp.ones(16) for _ in range(count)]
        return lambda xs: check([x * 2 for x in xs]), (leaves,)

    return build


def many_checks(count):
    def build(check):
        def fn(xs):
            return [check(x * 2) for x in xs]

        return fn, ([jnp.ones(16) for _ in range(count)],)

    return build


def first_calls(rounds=3):
    cases = dict(WORKLOADS)
    for count in (200, 2000):
        cases |= {f"{count:,} leaves": many_leaves(count), f"{count:,} checks": many_checks(count)}
    ways = ["checkify", "`tracefilter.jit`", "`jax.jit`"]
    rows = []
    for name, workload in cases.items():
        # On JAX 0.10, checkify takes minutes to compile these.
        skip = "2,000" in name and jax.__version_info__ < (0, 12)
        samples = {way: [] for way in ways[skip:]}
        for _ in range(1 if "2,000" in name else rounds):
            for way in samples:
                call = caller(workload, WAYS[way])
                jax.clear_caches()
                samples[way].append(once(call))
        seconds = [statistics.median(samples[way]) if way in samples else "-" for way in ways]
        rows.append([name, *seconds, "-" if skip else ratio(samples, ways[1], ways[0])])
    print_table("The first call, in seconds", ["", *ways, "`tracefilter.jit` over checkify"], rows)


def memory():
    rows = []
    for way in ["unchecked", "`jax.jit`", "`jax.jit`, donating"]:
        rows.append([way, f"{temporaries(WORKLOADS['big'], way):,}"])
    print_table("Temporary bytes on big, whose array has 32,000,000", ["", "bytes"], rows)


if __name__ == "__main__":
    wanted = sys.argv[1:] or [*WORKLOADS, "training", "grad", "first", "memory"]
    if names := [name for name in wanted if name in WORKLOADS]:
        steady(names)
    if "training" in wanted:
        training()
    if "grad" in wanted:
        gradient_outside()
    if "first" in wanted:
        first_calls()
    if "memory" in wanted:
        memory()
