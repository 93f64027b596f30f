"""Compare random checked programs with a NumPy reference, one for each seed from FIRST to LAST.

A hang or a crash ends the run with a stack dump, in which a frame is named after the seed.
"""

import argparse
import faulthandler
import logging
import os
import sys
import textwrap
import time
import traceback
import types
import warnings
from pathlib import Path

SEEDS_BETWEEN_CLEARING = 50
SEEDS_BETWEEN_UNCHECKED_RUNS = 10


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int, help="included")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=60, help="seconds for one seed")
    parser.add_argument("--brief", action="store_true", help="leave out the listings")
    parser.add_argument(
        "--unchecked",
        action="store_true",
        help="test the reference instead: compare it only with the programs without checks",
    )
    return parser.parse_args()


def configure_jax(devices):
    """This must precede the import of JAX. Optimising the machine code takes most of the time."""
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA warns of each sharded callback.
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["JAX_NUM_CPU_DEVICES"] = str(devices)


class SwallowedFaults(logging.Handler):
    """Collects the faults of its own that tracefilter survives, and would otherwise hide."""

    def __init__(self):
        super().__init__()
        self.texts = []

    def emit(self, record):
        self.texts.append(f"swallowed a fault: {self.format(record)}")


def problems_of(program, seed, only_unchecked):
    from differential import compare

    try:
        problems = [] if only_unchecked else compare.checked_problems(program, seed)
        if only_unchecked or problems or seed % SEEDS_BETWEEN_UNCHECKED_RUNS == 0:
            problems += compare.unchecked_problems(program, seed)
    except Exception:  # noqa: BLE001
        return [traceback.format_exc()]
    return problems


def renamed(function, name):
    """faulthandler prints no values, but it does print the names of functions."""
    return types.FunctionType(function.__code__.replace(co_name=name), function.__globals__)


def main():
    options = parse_arguments()
    configure_jax(options.devices)
    sys.path[0] = str(Path(__file__).parent.parent)
    import jax
    from differential.programs import generate

    faulthandler.enable()
    warnings.filterwarnings("ignore", "Some donated buffers were not usable")
    warnings.filterwarnings("ignore", ".* waits for its checks in spite of wait=False")
    warnings.filterwarnings("ignore", "tracefilter watched nothing")  # as ahead of time
    faults = SwallowedFaults()
    logger = logging.getLogger("tracefilter")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(faults)

    seeds = range(options.first, options.last + 1)
    bad = []
    start = time.monotonic()
    for count, seed in enumerate(seeds, 1):
        faulthandler.dump_traceback_later(options.timeout, exit=True)
        program = generate(seed, options.devices)
        problems = renamed(problems_of, f"seed_{seed}")(program, seed, options.unchecked)
        problems += faults.texts
        faults.texts.clear()
        if problems:
            bad.append(seed)
            listing = [] if options.brief else ["", str(program), ""]
            print(f"seed {seed} ({program.way}, {program.checks} checks)")
            print(textwrap.indent("\n".join(problems + listing), "  "), flush=True)
        if count % SEEDS_BETWEEN_CLEARING == 0:
            jax.clear_caches()
    pace = (time.monotonic() - start) / len(seeds)
    print(f"{len(bad)} of {len(seeds)} seeds were bad, at {pace:.2f} s a seed: {bad}")
    return 1 if bad else 0


if __name__ == "__main__":
    sys.exit(main())
