"""A call that raises leaves its donated arguments as they were."""

import contextlib
import dataclasses
import functools
import gc
import logging
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax._src import effects
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.layout import Format, Layout
from jax.extend.core import Effect, Primitive
from jax.interpreters import mlir
from support import failure, line_of, nnx, run_script

import tracefilter
from tracefilter import CheckError, nonfinite, raise_if

JITS = {
    "jax.jit": functools.partial(jax.jit, donate_argnums=0),
    "tracefilter.jit": functools.partial(tracefilter.jit, donate_argnames="state"),
    "eqx.filter_jit": functools.partial(eqx.filter_jit, donate="all"),
    "tracefilter.filter_jit": functools.partial(tracefilter.filter_jit, donate="all"),
}
ADAM = optax.adam(0.1)
ADVICE = "TRACEFILTER_RESTORE=on"


def loss(params, x):
    return (jnp.log(x) @ params["w"] + params["b"]).var(axis=0).sum() + params["b"].sum()


def stepping(checked="grads"):
    def check(what, tree):
        return raise_if(tree, nonfinite) if what == checked else tree

    def step(state, x):
        params, moments, key = state
        key, noise = jax.random.split(key)
        check("inputs", jnp.log(x))
        value, grads = jax.value_and_grad(loss)(params, x + jax.random.uniform(noise) / 9)
        check("loss", value)
        updates, moments = ADAM.update(check("grads", grads), moments)
        return (check("state", optax.apply_updates(params, updates)), moments, key), value

    return step


def start(width=3):
    params = {"w": jnp.ones((width, width)) / 2, "b": jnp.zeros(width)}
    return params, ADAM.init(params), jax.random.key(0)


def batch(number, bad=False, width=3):
    x = np.random.default_rng(number).uniform(1, 2, (4, width)).astype("float32")
    x[2, 1] *= -1 if bad else 1
    return jnp.asarray(x)


def bits(tree):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
    data = lambda x: np.array((jax.random.key_data(x) if is_key(x) else x).copy())  # noqa: E731
    return [(jax.typeof(x), x.committed, data(x).tobytes()) for x in jax.tree.leaves(tree)]


def deleted(tree):
    return [x.is_deleted() for x in jax.tree.leaves(tree)]


@contextlib.contextmanager
def compilations():
    class Count(logging.Handler):
        def emit(self, record):
            names.extend([record.getMessage()] if "Compiling" in record.msg else [])

    names, logger = [], logging.getLogger("jax")
    with pytest.MonkeyPatch.context() as patch, jax.log_compiles():
        patch.setattr(logger, "handlers", [Count()])
        yield names


@pytest.mark.parametrize("checked", ["inputs", "loss", "grads"])
@pytest.mark.parametrize("way", JITS)
def test_skipping_a_batch_ends_where_a_run_without_it_does(way, checked):
    """The first call fails too, and so do two in a row on JAX's fast path."""
    ends = []
    for bad in [(), (0, 3, 4), (2,)]:
        step, state, good = JITS[way](stepping(checked)), start(), iter(range(4))
        for number in range(4 + len(bad)):
            x = batch(9, True) if number in bad else batch(next(good))
            before = bits((state, x))
            try:
                state, _ = step(state, x)
                assert number not in bad
            except CheckError as error:
                assert bits((state, x)) == before
                assert error.report.origin.primitive == "log"
        ends.append(bits(state))
    assert ends[0] == ends[1] == ends[2]


@pytest.mark.optimised
@pytest.mark.parametrize("way", JITS)
def test_a_passing_call_donates_and_computes_as_without_a_check(way):
    seen = []
    for checked in ["grads", None]:
        args = start(), batch(0)
        seen.append((JITS[way](stepping(checked))(*args)[0][0], deleted(args)))
    assert seen[0][1] == seen[1][1] == [True] * 8 + [False]
    jax.tree.map(np.testing.assert_allclose, seen[0][0], seen[1][0])


def test_nnx_modules_that_are_updated_in_place():
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        grads = nnx.grad(lambda model: (model(jnp.log(x)) ** 2).mean())(model)
        optimizer.update(model, raise_if(grads, nonfinite, name="grads"))

    ends = []
    for batches in [[0, 1, 2], [0, -1, 1, -1, 2]]:
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 1, rngs=rngs))
        optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
        for number in batches:
            if number < 0:
                assert failure(step, model, optimizer, batch(9, True)).report.origin
            else:
                step(model, optimizer, batch(number))
        ends.append(bits(nnx.state((model, optimizer))))
    assert ends[0] == ends[1]


def idle(state, x):
    return state, jnp.float32(0)


def once_warm(checked, state, x):
    return lax.cond(x[0, 0] > 0, stepping(checked), idle, state, x)


def closed_over(checked, state, x):
    return lax.cond(x[0, 0] > 0, lambda: stepping(checked)(state, x), lambda: idle(state, x))


def one_of_three(checked, state, x):
    return lax.switch((x[0, 0] > 0) * 2, [idle, stepping(None), stepping(checked)], state, x)


def nested(checked, state, x):
    return lax.cond(x[0, 1] > 0, functools.partial(once_warm, checked), idle, state, x)


def checked_before_too(checked, state, x):
    return once_warm(checked, state, raise_if(x, x < 0) if checked else x)


def changed_afterwards(checked, state, x):
    (params, *rest), value = once_warm(checked, state, x)
    return (params | {"b": params["b"] / 2}, *rest), value


BRANCHING = [once_warm, closed_over, one_of_three, nested, checked_before_too, changed_afterwards]


@pytest.mark.optimised
@pytest.mark.parametrize("fn", BRANCHING)
@pytest.mark.parametrize("way", ["jax.jit", "tracefilter.jit"])
def test_a_check_and_its_update_inside_a_branch(way, fn):
    step = JITS[way](lambda state, x: fn("grads", state, x))
    plain = jax.jit(functools.partial(fn, None))
    state, _ = step(start(), batch(0))
    before = bits(state)
    failure(step, state, batch(1, True))
    assert bits(state) == before
    expected = plain(plain(start(), batch(0))[0], batch(2))[0][0]
    jax.tree.map(np.testing.assert_allclose, step(state, batch(2))[0][0], expected)
    assert all(deleted(state))


def test_a_branch_needs_no_more_memory_than_the_gradients():
    def temporaries(checked):
        step = JITS["tracefilter.jit"](lambda state, x: once_warm(checked, state, x))
        sizes = step.lower(start(256), batch(0, width=256)).compile().memory_analysis()
        return sizes.temp_size_in_bytes

    assert temporaries("grads") - temporaries(None) <= 1.05 * 4 * 256 * 257


def in_a_loop(state, x):
    return lax.scan(lambda state, _: stepping()(state, x), state, length=2)


def in_two_branches(state, x):
    return once_warm("grads", once_warm("grads", state, x)[0], x)


def after_a_print(state, x):
    state, value = stepping(None)(state, x)
    jax.debug.callback(lambda *leaves: None, *jax.tree.leaves(state[:2]))
    return state, raise_if(value, nonfinite)


NEED_A_COPY = [
    stepping("state"),
    in_a_loop,
    after_a_print,
    functools.partial(once_warm, "state"),
    in_two_branches,
    jax.checkpoint(functools.partial(once_warm, "grads")),
]


@pytest.mark.parametrize("fn", NEED_A_COPY)
@pytest.mark.parametrize("way", ["jax.jit", "tracefilter.jit"])
def test_a_second_copy_of_the_state_is_made_unless_memory_is_short(way, fn, monkeypatch):
    step, state = JITS[way](lambda state, x: fn(state, x)), start()
    report = failure(step, state, batch(0, True)).report
    assert bits(state) == bits(start())
    assert report.origin.lineno == line_of(loss, "jnp.log")
    step(state, batch(0))
    assert all(deleted(state))
    monkeypatch.setenv("TRACEFILTER_RESTORE", "auto")
    state = start()
    report = failure(JITS[way](lambda state, x: fn(state, x)), state, batch(0, True)).report
    assert all(deleted(state)) and report.leaves and report.origin is None
    assert ADVICE in report.no_origin and str(report).count(ADVICE) == 1


def test_auto_hands_back_what_needs_no_copy(monkeypatch):
    monkeypatch.setenv("TRACEFILTER_RESTORE", "auto")
    state = start()
    assert failure(JITS["jax.jit"](stepping()), state, batch(0, True)).report.origin
    assert bits(state) == bits(start())


SHORT_OF_MEMORY = """
import resource, jax, jax.numpy as jnp, tracefilter
def step(w):
    def one(w, rate):
        return w + tracefilter.raise_if(rate, rate < 0), None
    return jax.lax.scan(one, w, jnp.arange(2.0))[0]
step, w = jax.jit(step, donate_argnums=0), jnp.ones(250_000_000).block_until_ready()
compiled = step.lower(w).compile()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 500_000_000, resource.RLIM_INFINITY))
print(compiled(w).shape)
"""


@pytest.mark.slow
def test_if_the_copy_does_not_fit_the_error_names_auto(tmp_path):
    error = run_script(tmp_path, SHORT_OF_MEMORY).stderr
    assert "Out of memory" in error and error.count("Traceback") == 1
    assert "second copy of 1,000,000,000 bytes" in error and "TRACEFILTER_RESTORE=auto" in error
    advised = run_script(tmp_path, SHORT_OF_MEMORY, env={"TRACEFILTER_RESTORE": "auto"})
    assert advised.stdout == "(250000000,)\n", advised.stderr


def test_nothing_runs_again_after_memory_ran_out():
    def fn(x):
        return jnp.sort(jnp.broadcast_to(raise_if(x, x < 0), 10**14) + jnp.arange(10**14.0))[9]

    with compilations() as compiled, pytest.raises(RuntimeError, match="Out of memory") as caught:
        jax.jit(fn)(1.0)
    assert len(compiled) == 1 and "RESTORE" not in str(caught.value)


def test_off(monkeypatch):
    """The advice comes for a failure that is not about NaN, too."""
    monkeypatch.setenv("TRACEFILTER_RESTORE", "off")
    x = -jnp.ones(2)
    report = failure(jax.jit(lambda x: raise_if(x, x < 0) + 1, donate_argnums=0), x).report
    assert x.is_deleted() and report.leaves[0].values == (-1, -1)
    assert ADVICE in str(report)
    with pytest.raises(RuntimeError, match="values of x, which has been donated"):
        tracefilter.explain(lambda x: x)(x)


def test_a_check_around_or_inside_an_inner_jit():
    def around(state, x):
        state, value = jax.jit(stepping(None))(state, x)
        return state, raise_if(value, nonfinite)

    for fn in around, jax.jit(stepping()):
        state = start()
        assert failure(JITS["jax.jit"](fn), state, batch(0, True)).report.origin
        assert bits(state) == bits(start())


@pytest.mark.parametrize("jit", [jax.jit, tracefilter.jit])
def test_arguments_of_odd_kinds(jit):
    """Weak, passed on, replaced, swapped, reshaped, cast, unused, or with no result to match."""

    def fn(x, args):
        raise_if(x, x < 0)
        weak, same, reset, a, b, flat, cast, count, _, big = args
        results = weak * jnp.float32(2), same, jnp.zeros(3) * reset[0], b, a, flat.reshape(2, 3) + 1
        return *results, cast.astype(int), big + count

    def make():
        arrays = [jnp.arange(float(n)) + i for i, n in enumerate([2, 3, 4, 4, 6, 7])]
        return [jnp.asarray(1.5), *arrays, jnp.int32(3), jnp.ones(9), jnp.ones(999)]

    jitted, args = jit(fn, donate_argnums=1), make()
    with warnings.catch_warnings(action="ignore"):  # Some buffers are not usable.
        failure(jitted, jax.device_put(-1, jax.devices()[0]), args)
        assert bits(args) == bits(make())
        assert bits(jitted(1, args)) == bits(jax.jit(fn)(1, make()))
    assert not args[8].is_deleted()


def test_an_unusable_donation_still_warns():
    with pytest.warns(UserWarning, match="not usable"):
        jax.jit(lambda x: raise_if(x, x < 0).sum(), donate_argnums=0)(jnp.ones(3))


def test_vmap_of_a_jit_compiling_ahead_of_time_and_a_droppable_check():
    fn = lambda x: raise_if(x, x < 0) + 1  # noqa: E731
    compiled = tracefilter.jit(fn, donate_argnums=0).lower(jnp.ones(2)).compile()
    droppable = jax.jit(lambda x: raise_if(x, x < 0, droppable=True) + 1, donate_argnums=0)
    for call in jax.vmap(jax.jit(fn, donate_argnums=0)), compiled, droppable:
        x = jnp.array([1.0, -1.0])
        failure(call, x)
        assert x.tolist() == [1, -1]


def test_prints_and_warnings_around_the_check(capsys):
    """Those in front of it happen once, and those after it only if it passes."""

    @jax.jit(donate_argnums=0)
    def step(state, x):
        jax.debug.print("before")
        raise_if(x, x < 2, "small", on_error="warn")
        state = state + raise_if(jnp.log(x), nonfinite)
        jax.debug.print("after {}", state[0])
        return raise_if(state, state > 0, "positive", on_error="warn")

    state = jnp.ones(3)
    with pytest.warns(tracefilter.CheckWarning) as caught:
        assert failure(step, state, -1.0).report.origin.primitive == "log"
        assert step(state, 1.0).tolist() == [1, 1, 1]
    assert [w.message.report.message for w in caught] == ["small", "small", "positive"]
    assert capsys.readouterr().out == "before\nbefore\nafter 1.0\n"


def test_without_waiting_the_failed_call_passes_its_state_on():
    step = tracefilter.jit(stepping(), donate_argnums=0, wait=False)
    state, _ = step(start(), batch(0, True))
    assert failure(tracefilter.wait).report.origin.primitive == "log"
    assert bits(state) == bits(start())
    state, _ = step(state, batch(0, True))
    jax.jit(stepping(None), donate_argnums=0)(state, batch(1))
    report = failure(tracefilter.wait).report
    assert report.leaves and "wait=True" in report.no_origin


def temporaries(checked, width=256):
    args = start(width), batch(0, width=width)
    compiled = JITS["tracefilter.jit"](stepping(checked)).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("checked", ["inputs", "loss", "grads"])
def test_no_more_memory_than_the_gradients(checked):
    assert temporaries(checked) - temporaries(None) <= 1.05 * 4 * 256 * 257


def test_elementwise_work_is_not_stored():
    fn = tracefilter.jit(lambda x: raise_if(x / 2, nonfinite) + 1, donate_argnums=0)
    assert fn.lower(jnp.ones(10**6)).compile().memory_analysis().temp_size_in_bytes < 10**5


def with_a_scan(state, x):
    return stepping()(state, lax.scan(lambda x, _: (jnp.sqrt(x), None), x, length=3)[0])


@pytest.mark.parametrize("fn", [stepping(), with_a_scan])
@pytest.mark.parametrize("way", JITS)
def test_a_second_failure_compiles_nothing_and_keeps_nothing(way, fn):
    step, state = JITS[way](lambda state, x: fn(state, x)), start()
    state, _ = step(state, batch(0))
    with compilations() as first:
        failure(step, state, batch(1, True))
    gc.collect()
    arrays = len(jax.live_arrays())
    with compilations() as later:
        for number in range(3):
            state, _ = step(state, batch(number))
            assert failure(
                step, state, jnp.asarray(np.array(batch(number, True))[::-1])
            ).report.origin
    gc.collect()
    assert first and not later
    assert len(jax.live_arrays()) <= arrays


def test_the_order_of_the_results_does_not_matter():
    def step(state, x):
        grads = raise_if(jax.grad(lambda w: jnp.log(w * x).sum() ** 2)(state), nonfinite)
        return grads, state - grads

    state = jnp.ones(3)
    assert failure(JITS["jax.jit"](step), state, -1.0).report.origin
    assert state.tolist() == [1, 1, 1]


def decay(params, update):
    return 0.99 * params + raise_if(update, nonfinite)


def momentum(params, trace, grads):
    trace = raise_if(grads, nonfinite) + 0.9 * trace
    return params - 0.1 * trace, trace


@pytest.mark.parametrize(("fn", "count"), [(decay, 2), (momentum, 3)])
@pytest.mark.parametrize("jit", [jax.jit, tracefilter.jit])
def test_more_donated_arrays_of_one_shape_than_results(jit, fn, count):
    def make():
        return [*(jnp.full(2, 1.0 + i) for i in range(count - 1)), jnp.array([1.0, jnp.nan])]

    args = make()
    assert failure(jit(fn, donate_argnums=range(count)), *args).report.origin
    assert bits(args) == bits(make())


def test_a_donated_scalar_that_only_the_flag_could_replace():
    fn = jax.jit(lambda x, count: raise_if(x, x < count), donate_argnums=1)
    count = jnp.int32(5)
    failure(fn, jnp.ones(2), count)
    assert count == 5


def frozen_total(check, w, x):
    total = jax.new_ref(0.0)
    total[...] += x
    check(x)
    total[...] += 100
    return w + 1, jax.freeze(total)


def frozen_gradients(check, w, x):
    grads = jax.new_ref(jnp.zeros(3))
    value, pull = jax.vjp(lambda w: (w * w * x).sum(), w)
    pull.with_refs(grads)(1.0)
    check(value)
    return w - jax.freeze(grads)


def made_after_the_check(check, w, x):
    check(x)
    new = jax.new_ref(w)
    new[0] += x
    before = new[...]
    new[1] += x
    return jax.freeze(new), before.sum()


@pytest.mark.parametrize("fn", [frozen_total, frozen_gradients, made_after_the_check])
def test_refs_inside_the_program_keep_their_order(fn):
    step = jax.jit(functools.partial(fn, lambda x: raise_if(x, nonfinite)), donate_argnums=0)
    w = jnp.ones(3)
    failure(step, w, jnp.nan)
    assert bits(step(w, 5.0)) == bits(jax.jit(functools.partial(fn, id))(jnp.ones(3), 5.0))


def test_an_effect_that_we_do_not_know_keeps_its_place_outside_any_loop():
    class Foreign(Effect):
        pass

    effects.lowerable_effects.add_type(Foreign)  # It is not allowed in control flow.
    note, lowered, foreign = Primitive("note"), [], Foreign()
    note.def_effectful_abstract_eval(lambda x, label: (x, {foreign}))
    mlir.register_lowering(note, lambda ctx, x, label: lowered.append(label) or [x])

    def step(w, x):
        note.bind(x, label="before")
        w = note.bind(w + raise_if(x, nonfinite), label="update")
        note.bind(x, label="after")
        return w

    w = jnp.ones(3)
    failure(jax.jit(step, donate_argnums=0), w, jnp.nan)
    assert (lowered[:3], w.tolist()) == (["before", "update", "after"], [1, 1, 1])


@pytest.mark.parametrize("way", [*JITS, "ahead of time"])
def test_no_constructor_runs_on_the_results_of_a_failed_call(way):
    built = []

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Doubled:
        x: jax.Array

        def __post_init__(self):
            if isinstance(self.x, jax.Array):
                built.extend([] if isinstance(self.x, jax.core.Tracer) else [self.x.tolist()])
                self.x = self.x * 2

    def build(check):
        step = JITS.get(way, JITS["jax.jit"])(lambda state, x: Doubled(state + check(x)))
        return step if way in JITS else step.lower(jnp.ones(2), jnp.float32(0)).compile()

    step = build(lambda x: raise_if(x, nonfinite))
    for _ in range(2):
        w = jnp.ones(2)
        built.clear()
        failure(step, w, jnp.float32("nan"))
        assert (w.tolist(), built) == ([1, 1], [])
        assert bits(step(w, jnp.float32(1))) == bits(build(abs)(jnp.ones(2), jnp.float32(1)))


@pytest.mark.parametrize("given", ["in and out", "in", "by the array", "ahead of time"])
def test_a_restored_array_keeps_its_layout(given):
    columns = Format(Layout((1, 0)), jnp.ones(()).sharding)
    options = {} if given == "by the array" else {"in_shardings": (columns, None)}
    options |= {"out_shardings": columns} if given == "in and out" else {}
    step = jax.jit(lambda w, x: w - raise_if(jnp.log(x), nonfinite), donate_argnums=0, **options)
    make = lambda: jax.device_put(jnp.arange(12.0).reshape(3, 4), columns)  # noqa: E731
    step = step.lower(make(), 1.0).compile() if given == "ahead of time" else step
    step(make(), 1.0)
    w = make()
    assert failure(step, w, -1.0).report.origin
    assert (w.format, w.tolist()) == (make().format, make().tolist())
    assert step(w, 1.0).tolist() == make().tolist()


def test_a_check_that_keeps_its_callback_turns_donation_off():
    """No rewrite enters a `custom_partitioning`."""
    hidden = custom_partitioning(lambda x: raise_if(x, x < 0))
    hidden.def_partition(None, sharding_rule="i -> i")
    for after in (lambda x: x), (lambda x: raise_if(x, nonfinite)):
        step = jax.jit(lambda w, x, after=after: w + after(hidden(x)), donate_argnums=0)
        w = step(jnp.ones(2), jnp.ones(2))
        with pytest.raises(CheckError):
            step(w, -jnp.ones(2))
        assert w.tolist() == [2, 2]
