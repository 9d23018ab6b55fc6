"""Robust accuracy in one call: the command's job, on objects in place of names, and without a run folder."""

import collections
import dataclasses
import logging
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike, Float, Int, Shaped

from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError
from jaxpure.evaluation.attack_store import AttackFiles
from jaxpure.evaluation.image_scores import WORST_CASE
from jaxpure.evaluation.job import EvaluationChunk, EvaluationJob
from jaxpure.evaluation.papers import has_ensemble
from jaxpure.evaluation.parsing import with_protocol
from jaxpure.evaluation.settings import EvaluationOptions, with_default_attack
from jaxpure.evaluation.summaries import summarize_evaluation, with_attack_options_as_columns
from jaxpure.evaluation.warnings import find_warnings
from jaxpure.inputs.labels import label_objects
from jaxpure.inputs.opening import open_inputs
from jaxpure.inputs.purifiers import method_of, open_purifier
from jaxpure.inputs.settings import InputSettings
from jaxpure.names import Named
from jaxpure.protocols import Images, Keys, Logits, Purify, true_float32
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.job import ChunkResult, run_chunks
from jaxpure.runs.records import joined
from jaxpure.runs.warnings import TableWarning, warning_texts, with_warnings
from jaxpure.settings import with_keywords
from jaxpure.threats.host import on_host

_log = logging.getLogger("jaxpure")


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The tables that `jaxpure evaluate` writes, and the attacked images by (purifier, attack, gradient).

    With several budgets or seeds, a key is (purifier, attack, gradient, budget, seed).
    """

    table: pd.DataFrame
    curve: pd.DataFrame
    cost: pd.DataFrame
    adjoint: pd.DataFrame | None
    attacked: dict[tuple[Any, ...], Float[np.ndarray, "batch h w c"]]
    warnings: list[str]
    gradient: pd.DataFrame | None = None
    paired: pd.DataFrame | None = None
    checks: pd.DataFrame | None = None
    resubmission: pd.DataFrame | None = None
    flows: dict[tuple[Any, ...], Float[np.ndarray, "batch h w 2"]] | None = None
    """Under the norm `flow`, the flows that give the attacked images, by the same keys."""


@with_keywords(EvaluationOptions)
@true_float32()
def evaluate(
    purifier: Purify | Mapping[str, Purify | None] | None,
    logits: Logits | Callable[[Keys, Images], ArrayLike],
    images: Shaped[ArrayLike, "batch h w c"],
    labels: Int[ArrayLike, " batch"],
    **keywords: Any,
) -> Evaluation:
    """Attack `logits(purifier(keys, x))`, and score it on `draws` draws of noise that no attack saw.

    `purifier` is a callable, None for the bare classifier, or a mapping from names to either. Every purifier
    meets every `attack` under every `gradient` mode. The default is the auto attack, which chooses its own gradients; a
    `gradient` without an `attack` means PGD. `checks` says whether each result can be trusted. A random classifier
    is given as `logits(keys, x)`, and with `ensemble=K` the model is the mean logits of K purifications.

    Images are uint8 or in [0, 1], as NHWC or NCHW, and grey ones are repeated for colour models. The budget defaults
    to 8/255 for "linf", 0.5 for "l2", 12 for "l1", and 0.05 for "flow" and "lpips". The keywords are the flags of
    `jaxpure evaluate`. As there, images go through in chunks, and the batch is halved if memory runs out. `attack` may
    hold functions, and `attacked` arrays; a mapping gives them names. A `protocol` sets the attack and the scoring, and
    leaves the purifier and the images as given.

    >>> import jaxpure, numpy as np
    >>> x = np.full((4, 8, 8, 3), 0.5, np.float32) + np.float32([0.1, 0, 0])
    >>> result = jaxpure.evaluate(None, lambda x: x.mean((1, 2)), x, [0] * 4, budget=0.2, iterations=4)
    >>> result.table.loc[0, ["scoring", "clean", "robust"]].tolist()
    ['mean', np.float64(1.0), np.float64(0.0)]
    """
    data = Dataset.from_arrays("The input", np.asarray(images), np.asarray(labels))
    given = with_default_attack(label_objects(keywords, ATTACKS, EvaluationOptions))
    options = with_protocol(EvaluationOptions, given, data=data.name, crop=data.image_size)
    by_label = purifier if isinstance(purifier, Mapping) else {"none" if purifier is None else "purifier": purifier}
    rows = [Named.labelled(label, purify, has_options=True) for label, purify in by_label.items()]
    purifiers = [open_purifier(variant, {}) for named in rows for variant in named.variants()]
    bare = [each.named.label for each in purifiers if method_of(each.named) == "none"]
    if unloaded := [each.named for each in purifiers if each.options.diffuses]:
        raise InputError(
            f"{unloaded[0]} needs a score model. Give it to jaxpure.load_purifier, and evaluate the result."
        )
    settings = InputSettings(classifier=Named("The classifier", logits), batch=options.batch)
    inputs = open_inputs(settings, ["classifier"], purifiers, images=data, takes_random_classifier=True)

    results: list[ChunkResult] = []
    threat, clean = options.threat_model(), inputs.data.floats()
    points: dict[Any, np.ndarray] = collections.defaultdict(lambda: np.array(threat.origin(clean)))
    key_length = 3 if len(options.budget) == len(options.seed) == 1 else None

    def keep(chunk: EvaluationChunk, result: ChunkResult, seconds: float) -> None:
        results.append(result)
        for plan in chunk.plans:
            finished = job.store.load(plan, chunk.rows, inputs.data[chunk.rows.start : chunk.rows.stop])
            assert finished
            points[plan.combination[:key_length]][chunk.rows] = finished.points

    with tempfile.TemporaryDirectory() as folder:
        job = EvaluationJob(inputs, options, AttackFiles(RunFolder(Path(folder))))
        if options.batch is None:
            job.fit_batch()
        run_chunks(job, job.plan({}), {}, keep)
    records = joined([result.records for result in results])
    tables = summarize_evaluation(records, options.scoring, ensemble=has_ensemble(options.as_stored()), bare=bare)
    table_warnings = find_warnings(records["evaluate"], tables, bare)
    for warning in warning_texts(table_warnings):
        _log.warning("%s", warning)
    table_warnings = [*map(TableWarning, inputs.warnings), *table_warnings]
    tables["evaluate"] = with_warnings("evaluate", tables["evaluate"], table_warnings, WORST_CASE)
    tables = {name: with_attack_options_as_columns(table) for name, table in tables.items()}
    return Evaluation(
        table=tables["evaluate"],
        curve=tables["evaluate_curve"],
        cost=tables["evaluate_cost"],
        adjoint=tables.get("evaluate_adjoint"),
        attacked={key: on_host(threat.image, clean, own) for key, own in points.items()},
        warnings=warning_texts(table_warnings),
        gradient=tables.get("evaluate_gradient"),
        paired=tables.get("evaluate_paired"),
        checks=tables["evaluate_checks"],
        resubmission=tables.get("evaluate_resubmission"),
        flows=dict(points) if options.norm == "flow" else None,
    )
