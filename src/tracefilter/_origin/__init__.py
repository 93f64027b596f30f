"""The replay that finds where a non-finite value was made."""
