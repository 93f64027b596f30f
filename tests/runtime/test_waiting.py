"""When, and to whom, the failure of a call that did not wait is raised."""

import gc
import pickle
import textwrap
import threading
import time
import weakref

import jax
import jax.numpy as jnp
import pytest
from support import failure, run_script

import tracefilter
from tracefilter import CheckError, raise_if


def step(state):
    return {"x": raise_if(state["x"], state["x"] < 0, "got {value}") - 1}


def not_waiting(fn=step):
    return tracefilter.jit(fn, donate_argnums=0, wait=False)


@pytest.mark.parametrize(
    "build", [not_waiting, lambda: tracefilter.filter_jit(step, donate="all", wait=False)]
)
def test_wait_raises_once(build):
    """The report is of the arguments as they were, and a later good call is clean."""
    fn, state = build(), {"x": jnp.array(-3.0)}
    assert fn(state)["x"] == -3
    state["x"] = jnp.array(5.0)
    with pytest.raises(CheckError, match=r"got -3\.0") as caught:
        tracefilter.wait()
    assert "test_waiting.py" in caught.value.__notes__[0]
    assert fn(state)["x"] == 4
    assert tracefilter.wait() is None


def test_a_later_call_raises_the_first_failure():
    """Failures that follow from it are not raised after it."""
    fn, state = not_waiting(), {"x": jnp.array(3.0)}
    with pytest.raises(CheckError, match=r"got -1\.0"):
        for _ in range(30):
            state = fn(state)
    assert tracefilter.wait() is None


@pytest.mark.parametrize("kind", [None, ValueError])
def test_deferred_is_found_for_any_class_and_is_not_stored(kind):
    fn = lambda x: raise_if(x, x < 0, error=kind)  # noqa: E731
    assert failure(jax.jit(fn), -1.0).deferred is False
    not_waiting(fn)(-1.0)
    error = failure(tracefilter.wait)
    assert error.deferred is True and pickle.loads(pickle.dumps(error)).deferred is False


@pytest.mark.parametrize(("last", "status"), [(-1.0, 1), (1.0, 0)])
def test_a_failure_that_nobody_raised_fails_the_process_last_of_all(tmp_path, last, status):
    source = f"""
        import atexit, jax, tracefilter
        atexit.register(print, "earlier handler")
        unclosed = open("log.txt", "w")
        unclosed.write("kept")
        jax.jit(lambda x: tracefilter.raise_if(x, x < 0, "bad", wait=False) > 0)({last})
        atexit.register(print, "later handler")
    """
    result = run_script(tmp_path, source)
    assert (result.returncode, result.stdout) == (status, "later handler\nearlier handler\n")
    assert result.stderr.count("CheckError: bad") == status
    assert (tmp_path / "log.txt").read_text() == "kept"


ENDINGS = {
    "in a forked child": """
        child = multiprocessing.get_context("fork").Process(target=fail)
        child.start(), child.join(), sys.exit(child.exitcode)
    """,
    "in an exit handler": "atexit.register(fail)",
}


@pytest.mark.parametrize("name", ENDINGS)
def test_nor_does_a_failure_pass_where_no_exit_handler_follows(tmp_path, name):
    source = """
import jax, tracefilter, atexit, multiprocessing, sys
def fail():
    jax.jit(lambda x: tracefilter.raise_if(x, x < 0, "bad", wait=False) > 0)(-1.0)
"""
    result = run_script(tmp_path, source + textwrap.dedent(ENDINGS[name]))
    assert (result.returncode, result.stderr.count("CheckError: bad")) == (1, 1)


def test_an_interrupt_while_a_failure_is_reported_does_not_lose_it():
    interrupts = [KeyboardInterrupt()]

    def word(tree):
        if interrupts:
            raise interrupts.pop()
        return "worded"

    not_waiting(lambda x: raise_if(x, x < 0, word))(-1.0)
    with pytest.raises(KeyboardInterrupt):
        tracefilter.wait()
    assert failure(tracefilter.wait).report.message == "worded"


@pytest.mark.parametrize("fill", [1.0, -1.0])
def test_the_last_call_of_a_thread_is_settled_when_the_thread_ends(fill):
    score, arguments = jax.jit(lambda x: raise_if(x, x < 0, wait=False).sum()), []

    def answer():
        x = jnp.full(8, fill)
        arguments.append(weakref.ref(x))
        score(x)

    for _ in range(3):
        thread = threading.Thread(target=answer)
        thread.start()
        thread.join()
    deadline = time.monotonic() + 60
    while any(x() is not None for x in arguments):
        assert time.monotonic() < deadline
        time.sleep(0.01)
        gc.collect()
    for _ in range(3 if fill < 0 else 0):
        assert failure(tracefilter.wait).report.leaves[0].count == 8


def test_the_next_call_raises_before_it_runs():
    ran = []

    def fn(x):
        jax.debug.callback(ran.append, x)
        return raise_if(x, x < 0)

    jitted = not_waiting(fn)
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
    x = not_waiting()({"x": -jnp.ones(())})["x"]
    with pytest.raises(CheckError, match=r"got -1\.0"):
        second(x)
    assert x == -1


def test_a_function_that_is_compiled_ahead_of_time_need_not_wait():
    assert not_waiting().trace({"x": 1.0}).lower().compile()({"x": -1.0})["x"] == -1
    assert failure(tracefilter.wait).deferred


def test_an_outer_jit_decides_for_itself():
    inner = tracefilter.jit(step, wait=False, inline=True)
    assert not failure(jax.jit(lambda state: inner(state)), {"x": -1.0}).deferred
