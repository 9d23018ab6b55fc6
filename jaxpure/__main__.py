"""`python -m jaxpure`, for a checkout that is not installed."""

from jaxpure.cli.process import run

run()
