"""Certified accuracy, from each image's radius."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxpure.certificates.radius import radius
from jaxpure.intervals import wilson

_PUBLISHED_STEP, _MOST_RADII, _SMALLEST = 0.25, 40, 1e-6


def radii_up_to(largest: float) -> Float[np.ndarray, " radii"]:
    """Radii from 0 to past `largest`, at the step of published tables, halved or doubled to give 20 to 40 radii."""
    largest = max(largest, _SMALLEST)
    step = _PUBLISHED_STEP * 2 ** np.ceil(np.log2(largest / _MOST_RADII / _PUBLISHED_STEP))
    return step * np.arange(largest // step + 2)


def summarize_certificates(records: pd.DataFrame, samples: int, alpha: float) -> dict[str, pd.DataFrame]:
    """Make the tables `certify` and `certify_images`. An abstention counts as misclassified at every radius."""
    by_image = records.sort_values("sigma", kind="stable", ignore_index=True)
    radii = radii_up_to(float(radius(records.sigma.max(), samples, samples, alpha)))
    rows = [
        {"sigma": sigma, "radius": least, "images": len(of_sigma)}
        | wilson(((of_sigma.prediction == of_sigma.label) & (of_sigma.radius >= least)).to_numpy()).columns("accuracy")
        for sigma, of_sigma in by_image.groupby("sigma")
        for least in radii
    ]
    return {"certify": pd.DataFrame(rows), "certify_images": by_image}
