"""Draws an uncaught check failure with no set-up."""


def arm() -> None:
    """Chain the hooks that take only check failures. Called at each failure, from any thread."""
