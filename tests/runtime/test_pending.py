import jax
import jax.numpy as jnp
import pytest
from support import run_script

import tracefilter
from tracefilter import CheckError, raise_if


def step(state):
    return {"x": raise_if(state["x"], state["x"] < 0, "got {value}") - 1}


@pytest.mark.parametrize("jit", [tracefilter.jit, tracefilter.filter_jit])
def test_wait_raises_once(jit):
    """The report is of the arguments as they were, and a later good call is clean."""
    fn, state = jit(step, wait=False), {"x": jnp.array(-3.0)}
    assert fn(state)["x"] == -3
    state["x"] = jnp.array(5.0)
    with pytest.raises(CheckError, match=r"got -3\.0") as caught:
        tracefilter.wait()
    assert "test_pending.py" in caught.value.__notes__[0]
    assert fn(state)["x"] == 4
    assert tracefilter.wait() is None


def test_a_later_call_raises_the_first_failure():
    """Failures that follow from it are not raised after it."""
    fn, state = tracefilter.jit(step, wait=False), {"x": jnp.array(3.0)}
    with pytest.raises(CheckError, match=r"got -1\.0"):
        for _ in range(30):
            state = fn(state)
    assert tracefilter.wait() is None


def test_printed_at_exit(tmp_path):
    source = """
        import tracefilter
        tracefilter.jit(lambda x: tracefilter.raise_if(x, x < 0, "got {value}"), wait=False)(-1.0)
        print("end")
    """
    result = run_script(tmp_path, source)
    assert (result.stdout, result.stderr.count("CheckError: got -1.0")) == ("end\n", 1)


def test_the_next_call_raises_before_it_runs():
    ran = []

    def fn(x):
        jax.debug.callback(ran.append, x)
        return raise_if(x, x < 0)

    jitted = tracefilter.jit(fn, wait=False)
    jitted(-1)
    with pytest.raises(CheckError) as caught:
        jitted(1)
    jax.effects_barrier()
    assert caught.value.__notes__[0].endswith("1 call ago.") and ran == [-1]


@pytest.mark.parametrize("ending", ["tracefilter.wait(); tracefilter.wait()", "del step"])
def test_warnings_that_were_held_back_are_counted_at_wait_or_at_exit(tmp_path, ending):
    source = f"""
        import sys, jax, tracefilter
        step = jax.jit(lambda x: tracefilter.raise_if(x, x < 0, name="x", on_error="warn"))
        for _ in range(15):
            step(-1)
        {ending}
        print("end", file=sys.stderr)
    """
    before, after = run_script(tmp_path, source).stderr.split("end\n")
    assert before.count("Check failed in x") == 10
    count = "Check of x failed: 5 more times since its last warning"
    assert (before.count(count), after.count(count)) == ((1, 0) if "wait" in ending else (0, 1))


@pytest.mark.parametrize("ahead", [False, True])
def test_a_call_that_waits_raises_the_earlier_failure_and_not_its_symptom(ahead):
    second = jax.jit(lambda x: raise_if(x, x < 0, "symptom") + 1, donate_argnums=0)
    second = second.lower(jnp.ones(())).compile() if ahead else second
    x = tracefilter.jit(step, wait=False)({"x": -jnp.ones(())})["x"]
    with pytest.raises(CheckError, match=r"got -1\.0"):
        second(x)
    assert x == -1


def test_the_traced_form_of_a_function_that_does_not_wait_is_plain():
    traced = tracefilter.jit(step, wait=False).trace({"x": 1.0})
    assert str(traced.jaxpr) == str(jax.jit(step).trace({"x": 1.0}).jaxpr)
    assert traced.lower().compile()({"x": -1.0})["x"] == -1
    with pytest.raises(CheckError):
        tracefilter.wait()
