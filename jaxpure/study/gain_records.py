"""Gains as per-image records."""

import numpy as np

from jaxpure.runs.records import Records, image_table
from jaxpure.study.experiments import Batch
from jaxpure.study.gains import Gains
from jaxpure.study.spectrum import BAND_EDGES


def sensitivity_records(gains: Gains, horizon: int, batch: Batch) -> Records:
    """Turn gains into tables by step, by step and frequency band, and by position for the largest gain."""

    def rows(levels: np.ndarray, **columns: np.ndarray | None) -> list[dict[str, object]]:
        present = {name: values for name, values in columns.items() if values is not None}
        distinct = {t: index for index, t in enumerate(levels)}  # In a short chain, positions can share a level.
        return [
            {"horizon": horizon, "t": t} | {name: values[index] for name, values in present.items()}
            for t, index in distinct.items()
        ]

    by_step = rows(
        gains.t,
        rms_gain=gains.rms,
        adversarial_gain=gains.adversarial,
        adversarial_growth=gains.adversarial_growth,
        margin_gradient=gains.margin,
    )
    by_band = [
        row | {"frequency": edge}
        for band, edge in enumerate(BAND_EDGES[:-1])
        for row in rows(gains.t, gain=gains.bands[..., band])
    ]
    records = {
        "sensitivity": image_table(batch.ids, by_step),
        "sensitivity_bands": image_table(batch.ids, by_band).dropna(),
    }
    if gains.worst_t is not None:
        worst = rows(
            gains.worst_t,
            worst_gain=gains.worst,
            residual=gains.worst_residual,
            iterations=gains.worst_iterations,
            converged=gains.worst_converged,
        )
        records["sensitivity_worst"] = image_table(batch.ids, worst)
        if batch.examples:
            pictures = rows(gains.worst_t, direction=gains.worst_direction, effect=gains.worst_effect)
            shown = (row | {"input": batch.sources["clean"]} for row in pictures)
            records["sensitivity_directions"] = image_table(batch.ids[: batch.examples], shown)
    return records
