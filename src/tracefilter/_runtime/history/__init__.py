"""What the host remembers of a function's calls, and what a failure says about them."""
