"""Every change that tracefilter makes to JAX, and what happens on a JAX that does not allow it."""

from .applying import confirm as confirm
from .applying import prepare as prepare
from .applying import require as require
from .applying import withdraw as withdraw
from .rows import Feature as Feature
