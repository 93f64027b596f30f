import itertools

import diffrax
import equinox as eqx
import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import failure, run_script

import tracefilter
from tracefilter import CheckError, nonfinite, raise_if

jits = pytest.mark.parametrize("jit", [tracefilter.jit, tracefilter.filter_jit])


def positive(x):
    return raise_if(x, x < 0, "got {value}")


def test_options_and_methods():
    """Static and donated arguments go by number or name."""

    def scale(x, n, *, sign=1):
        return positive(x) * len(range(n)) * int(sign)

    for options in [
        {"static_argnums": 1, "static_argnames": "sign", "donate_argnums": 0},
        {"static_argnames": ("n", "sign"), "donate_argnames": "x"},
    ]:
        fn, x = tracefilter.jit(**options)(scale), jnp.ones(2)
        assert fn(x, 3, sign=-1).tolist() == [-3, -3]
        assert x.is_deleted()
        assert failure(fn, -jnp.ones(2), 3).report.message == "got -1.0"
    assert (
        failure(tracefilter.jit(scale, static_argnames="n"), n=2, x=-2.0).report.message
        == "got -2.0"
    )
    assert tracefilter.jit(scale).__name__ == "scale"

    class Model(eqx.Module):
        w: jax.Array

        @tracefilter.jit
        def __call__(self, x):
            return positive(self.w * x)

        @tracefilter.filter_jit
        def named(self, x, tag):
            return positive(self.w * x), tag

    model = Model(jnp.array(2.0))
    assert (model(2.0), model.named(2.0, tag="a")) == (4, (4, "a"))
    assert failure(model.named, -1.0, "a").report.message == "got -2.0"


@jits
def test_traces_once(jit):
    """Not for a failure, a second wrapper or the search for an origin; again for a new shape."""
    traces = []

    def fn(x):
        traces.append(x.shape)
        return raise_if(jnp.log(x), nonfinite)

    jit(fn)(jnp.ones(2))
    assert failure(jit(fn), -jnp.ones(2)).report.origin.primitive == "log"
    jit(fn)(jnp.ones(3))
    assert traces == [(2,), (3,)]


def test_filter_jit_takes_modules():
    """A module's arrays are traced, as the function too, and `donate` spares what it should."""
    model = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))
    np.testing.assert_allclose(tracefilter.filter_jit(model)(jnp.ones(2)), model(jnp.ones(2)), 1e-6)
    assert len(jax.tree.leaves(eqx.filter(tracefilter.filter_jit(model), eqx.is_array))) == 4
    same = tracefilter.filter_jit(lambda x: x)
    assert [same(x) for x in (1, "text", None)] == [1, "text", None]
    for donate, deleted in [
        ("none", [False, False]),
        ("all", [True, True]),
        ("all-except-first", [False, True]),
    ]:
        a, b = jnp.ones(2), jnp.ones(2)
        tracefilter.filter_jit(lambda a, b, c: (positive(a) + 1, b + 1), donate=donate)(
            b=b, a=a, c=jnp.ones(9)
        )
        assert [a.is_deleted(), b.is_deleted()] == deleted
    with pytest.raises(ValueError, match="all-except-first"):
        tracefilter.filter_jit(model, donate=True)


@pytest.mark.parametrize("wait", [True, False])
def test_filter_jit_raises_equinoxs_error_where_equinox_does(wait):
    fn = tracefilter.filter_jit(lambda x: eqx.error_if(x, x < 0, "below zero"), wait=wait)
    for _ in range(2):
        with pytest.raises(eqx.EquinoxRuntimeError, match="below zero"):
            fn(jnp.array(-1.0))
        assert fn(jnp.array(1.0)) == 1


def test_lower():
    """There is no callback, and the compiled function still raises."""
    x = jnp.ones(2)
    for fn, args in [
        (tracefilter.jit(lambda n, x: positive(x) * n, static_argnums=0), ()),
        (tracefilter.filter_jit(lambda n, x: positive(x) * n), (3,)),
    ]:
        lowered = fn.lower(3, x)
        assert "callback" not in lowered.as_text()
        compiled = lowered.compile()
        assert compiled(*args, x).tolist() == [3, 3]
        assert failure(compiled, *args, -x).report.message == "got -1.0"


def test_no_array_sized_temporary():
    fn = tracefilter.jit(lambda x: raise_if(x * 2, nonfinite) + 1)
    compiled = fn.lower(jax.ShapeDtypeStruct((8_000_000,), "float32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000


@jits
def test_under_another_trace(jit):
    """It is then a plain jit, whose checks the outer one handles."""
    assert jax.grad(jit(positive))(jnp.array(1.0)) == 1
    assert failure(jax.vmap(jit(positive)), jnp.array([1.0, -1.0])).report.batch_index == (1,)
    assert failure(
        jit(lambda x: lax.map(jit(positive), x)), jnp.array([1.0, -1.0])
    ).report.step == (1,)


def test_debug_nans_still_names_the_operation():
    """JAX calls the function again with no trace, which must not confuse the rewrite."""
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        tracefilter.jit(lambda x: jnp.log(positive(x) - 9))(jnp.array(1.0))


def test_steps_and_first_failure():
    """Every enclosing loop gives its step, and the first failure in time is the one reported."""

    def fn(x):
        def inner(i, total):
            raise_if(x[i], x[i] == total, "early in the body")
            raise_if(x[i], x[i] == total + 100, "late in the body")
            return total + 1

        def outer(total):
            return lax.scan(lambda t, _: (lax.fori_loop(0, 2, inner, t), None), total, length=3)[0]

        return lax.while_loop(lambda total: total < 50, outer, 0)

    with pytest.raises(CheckError) as caught:
        tracefilter.jit(fn)(jnp.array([10, 109]))
    assert caught.value.report.step == (1, 1, 1)
    assert str(caught.value).startswith(
        "late in the body, at while step 1, at scan step 1 of 3, at scan"
    )


def test_a_while_loop_stops():
    """Without the check, this loop would never end."""
    fn = tracefilter.jit(lambda x: lax.while_loop(lambda x: x != 0, lambda x: positive(x) - 1, x))
    assert failure(fn, 2.5).report.step == (3,)


def test_effects_happen_once():
    """Neither gathering the evidence nor finding the origin repeats them."""
    seen = []

    def step(x):
        jax.debug.callback(seen.append, x)
        jax.experimental.io_callback(seen.append, None, x)
        return raise_if(jnp.log(x), nonfinite)

    report = failure(tracefilter.jit(lambda x: lax.map(step, x)), jnp.array([1.0, -1.0])).report
    jax.effects_barrier()
    assert (sorted(map(float, seen)), report.origin.step) == ([-1, -1, 1, 1], (1,))


def test_refs_are_written_once():
    counter = jax.new_ref(jnp.zeros(()))

    def fn(x):
        counter[...] += 1
        return raise_if(jnp.log(x - counter[...]), nonfinite)

    assert "No origin: the value depends on a Ref" in str(failure(tracefilter.jit(fn), 0.0))
    assert counter[...] == 1


@pytest.mark.parametrize("donate", [(), 0])
def test_another_librarys_error_follows(donate):
    """Ours is raised, and theirs never happens."""

    def solve(y0, steps):
        term = diffrax.ODETerm(lambda t, y, _: 0 * positive(y) - 1)
        ys = diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, steps, 1.0, y0, max_steps=8).ys
        return positive(ys[0] + 99)

    fn = tracefilter.jit(solve, donate_argnums=donate)
    with pytest.raises(CheckError, match=r"got -0\.5") as caught:
        fn(jnp.array(2.5), 20.0)
    assert caught.value.__context__ is None
    with pytest.raises(
        (RuntimeError, ValueError), match="maximum number of solver steps"
    ) as caught:
        fn(jnp.array(50.0), 20.0)
    assert CheckError.find(caught.value) is None


def test_a_failure_that_does_not_repeat():
    """It is raised all the same, with its line."""
    values = itertools.count(-1.0)

    def fn():
        x = jax.pure_callback(lambda: np.float32(next(values)), jax.ShapeDtypeStruct((), "float32"))
        return raise_if(x, x < 0, name="draw")

    with pytest.raises(
        CheckError, match=r"Check of draw failed\nNo values: .*did not repeat"
    ) as caught:
        tracefilter.jit(fn)()
    assert caught.value.report.filename == __file__


def test_a_check_in_an_unknown_primitive_is_not_lost():
    fn = jax.custom_batching.custom_vmap(positive)
    fn.def_vmap(lambda size, batched, x: (x, True))
    with pytest.raises(CheckError, match=r"got -1\.0") as caught:
        tracefilter.jit(fn)(-1.0)
    assert caught.value.__context__ is None


@jits
def test_errors_while_tracing_keep_the_users_names(jit):
    def fn(flag):
        return 1 if flag else 0

    with pytest.raises(jax.errors.TracerBoolConversionError) as caught:
        jit(fn)(jnp.array(True))
    assert not any("src/tracefilter" in str(entry.path) for entry in caught.traceback)
    assert jit is tracefilter.filter_jit or "argument flag" in str(caught.value)


@pytest.mark.parametrize("jit", ["tracefilter.jit", "jax.jit"])
def test_persistent_cache(tmp_path, jit):
    """A second process finds the program in the cache, and its check still fails."""
    if jit == "jax.jit" and jax.__version_info__ < (0, 12):
        pytest.skip("JAX does not cache programs with callbacks")
    source = f"""
        import jax, numpy as np, tracefilter
        jax.config.update("jax_compilation_cache_dir", "cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        fn = {jit}(lambda x: tracefilter.raise_if(x, x < 0, "got {{value}}"))
        fn(np.ones(2))
        fn(-np.ones(2))
    """
    first, second = run_script(tmp_path, source), run_script(tmp_path, source, fresh=True)
    assert "cache_misses" in first.stdout
    assert "cache_hits" in second.stdout
    assert "cache_misses" not in second.stdout
    assert "CheckError: got -1.0" in second.stderr
