"""Why the operand of an origin was bad, and what to do about it."""
