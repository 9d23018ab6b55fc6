"""Running a benchmark as a script. This module imports no JAX."""

import sys
from collections.abc import Callable
from pathlib import Path

from jaxpure.errors import InputError, RunError

ROOT = Path(__file__).absolute().parent.parent


def run_script(main: Callable[[], None]) -> None:
    """Call `main`, and end as a command does: with a message, and status 2 for bad input or 1 for another failure."""
    try:
        main()
    except (InputError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
