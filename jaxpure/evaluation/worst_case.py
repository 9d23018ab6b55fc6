"""The ratings by which an image's worst case is chosen among several attacks on a random defence.

To take the lowest of several scores would favour the attack that was lucky on the scoring's noise. So each attacked
image is also rated on other noise samples. That is only done once an attack has a rival.
"""

from collections.abc import Iterable

import pandas as pd

from jaxpure.attacks.gradients import FROM_A_FILE, GRADIENTS, RACED
from jaxpure.data.dataset import Dataset
from jaxpure.diffusion.noise import Stream
from jaxpure.evaluation.attack_loop import HostImages
from jaxpure.evaluation.attack_progress import Spent
from jaxpure.evaluation.combinations import Combination
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.evaluation.selection import SELECTION_DRAWS, Selector


def rated_name(measurement: str) -> str:
    """The measurement that a chunk finishes by rating its own attack's images."""
    return f"rated {measurement}"


def rivals_among(names: Iterable[str], combination: Combination) -> list[Combination]:
    """The other attacks on the same purifier at the same budget and seed, from the names of measurements."""
    rivals, own = [], combination.measurement
    start = f"{combination.purifier}/"
    end = own.removeprefix(f"{start}{combination.attack}/{combination.gradient}")
    for name in names:
        attack, _, gradient = name.removeprefix(start).removesuffix(end).rpartition("/")
        rival = combination._replace(attack=attack, gradient=gradient)
        if name != own and gradient in (*GRADIENTS, FROM_A_FILE, RACED) and rival.measurement == name:
            rivals.append(rival)
    return rivals


def rating_records(
    plan: AttackPlan, combination: Combination, data: Dataset, images: HostImages, spent: Spent
) -> pd.DataFrame:
    """A row for each image that the `combination` made against the plan's defence. All attacks meet the same noise."""
    selector = Selector(plan.scorer(len(data), SELECTION_DRAWS), plan.options.target, stream=Stream.WORST_CASE)
    rating = selector.rate(data.ids, images, data.require_labels(), spent)
    columns = {"image": data.ids, "standing": rating.right, "margin": rating.margins.mean(0)}
    return pd.DataFrame(combination._asdict() | columns)
