"""Checks of what users' functions return, and of the arguments that callers pass to jaxpure's functions."""
