"""Checks of what users' functions return, and of the arguments that callers give to ours."""
