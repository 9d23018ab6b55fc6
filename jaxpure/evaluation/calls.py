"""The purifier's network calls behind a gradient, or behind an iteration of a search."""

import math
from collections.abc import Callable

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.search import Search
from jaxpure.protocols import Purify
from jaxpure.purifiers.cost import all_calls, score_calls

Counter = Callable[[Purify, bool], float]
"""`calls_of(purify, gradient)`, such as `all_calls` or `score_calls`."""


def calls_or_passes(purify: Purify, gradient: bool = False) -> float:
    """As `all_calls`, but a purifier that does not declare its networks counts as one network."""
    calls = all_calls(purify, gradient)
    return (3 if gradient else 1) if math.isnan(calls) else calls


def gradient_calls(view: Defence, calls_of: Counter) -> float:
    """The calls that one gradient takes, for one image and one EOT sample."""
    if view.differences:
        return (1 + view.differences.probes) * calls_of(view.purify, False)
    return calls_of(view.purify, not view.bpda)


def iteration_calls(view: Defence, search: Search, calls_of: Counter) -> float:
    """The calls that one iteration of the search takes, for one image."""
    forward = search.forward_passes * calls_of(view.purify, False)
    return search.draws.count * (search.gradient_passes * gradient_calls(view, calls_of) + forward)


def iteration_work(view: Defence, search: Search, calls_of: Counter = score_calls) -> int:
    """The purifier's calls in one iteration, and one call of the classifier for each EOT sample."""
    return int(iteration_calls(view, search, calls_of)) + search.draws.count
