"""Reading an evaluation's run folder of an older format. Nothing in it is rewritten but `run.json`.

In format 1 an evaluation had one budget and one seed, which only its settings state. From format 2, every record and
the name of every measurement and attack has its own. `implied` in `run.json` holds the two for those that have not.

From format 3, `default_attack` in `run.json` is the attack that the folder takes when none is named.
"""

from collections.abc import Mapping
from typing import Any

import pandas as pd

IMPLIED = ("budget", "seed")
FIRST_DEFAULT_ATTACK = "pgd"


def upgraded(description: dict[str, Any]) -> dict[str, Any]:
    """The content of a `run.json`, as today's format has it."""
    settings = description.get("settings", {})
    if description["format"] > 2 or settings.get("command") != "evaluate":
        return description
    description = description | {"default_attack": FIRST_DEFAULT_ATTACK}
    if description["format"] == 2:
        return description
    implied = {key: settings[key] for key in IMPLIED}
    return description | {"settings": settings | {key: [value] for key, value in implied.items()}, "implied": implied}


def with_implied(table: pd.DataFrame, implied: Mapping[str, Any]) -> pd.DataFrame:
    """A chunk's table with the columns that it lacks."""
    return table.assign(**{key: value for key, value in implied.items() if key not in table})
