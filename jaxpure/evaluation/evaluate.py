"""Robust accuracy in one call: `jaxpure evaluate` for Python objects, without a run folder."""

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
from jaxpure.evaluation.combinations import UNNAMED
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
    """The result of `evaluate`: the tables that `jaxpure evaluate` writes, and the attacked images.

    Accuracies are fractions from 0 to 1.

    Attributes:
        table: The main table, with a row for each purifier, attack, gradient mode, budget, seed and scoring. The
            columns `clean` and `robust` hold the accuracies, and `clean_low`, `clean_high`, `robust_low` and
            `robust_high` their 95% intervals. `failed_checks` names the checks that the attack failed. If a purifier
            has several attacks, the rows whose attack is `worst-case` use each image's strongest attack.
        curve: The accuracy during each attack, by `iteration`. Its column `in_loop_accuracy` is measured within the
            attack, and not on the scoring's noise samples, so it is not a robust accuracy.
        cost: The seconds and the network calls per image of each attack and defence.
        adjoint: The relative error of the `adjoint` gradient against the exact gradient, or `None` if that gradient
            mode was not used.
        attacked: The attacked images, as NHWC floats in [0, 1]. The keys are `(purifier, attack, gradient)`, or
            `(purifier, attack, gradient, budget, seed)` if there are several budgets or seeds.
        warnings: The warnings about the inputs and the results, as text.
        gradient: The median cosine similarity between each approximate gradient and the exact gradient, or `None` if
            no approximate gradient mode was chosen.
        paired: The paired differences in accuracy between every two purifiers, with intervals and p-values, or `None`
            if there is nothing to compare.
        checks: The checks for signs that an attack was too weak, with a row for each attack and check. Its column
            `result` says whether the check passed.
        resubmission: The probability that an attacked image is still classified correctly every time when the
            attacker submits it several times, or `None` if no defence was scored on several noise samples.
        flows: Under `norm="flow"`, the flow fields that give the attacked images, of shape `(batch, h, w, 2)` and with
            the same keys as `attacked`. Under any other norm, `None`.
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


@with_keywords(EvaluationOptions)
@true_float32()
def evaluate(
    purifier: Purify | Mapping[str, Purify | None] | None,
    logits: Logits | Callable[[Keys, Images], ArrayLike],
    images: Shaped[ArrayLike, "batch h w c"],
    labels: Int[ArrayLike, " batch"],
    **keywords: Any,
) -> Evaluation:
    """Measure the clean and the robust accuracy of a classifier behind one or more purifiers.

    The defence is `logits(purifier(keys, x))`. Each purifier is attacked with each `attack` under each `gradient` mode.
    The clean and the attacked images are then scored on `draws` noise samples that no attack used, and each attack is
    checked for signs that it was too weak. The default attack is `auto`, which chooses its own gradient modes. If
    `gradient` is given without `attack`, the attack is PGD.

    This function runs the same evaluation as the command `jaxpure evaluate`, but keeps no run folder. It processes the
    images in chunks, and halves the batch if the device runs out of memory.

    Args:
        purifier: A function `purify(keys, x)`, which gets one random key per image and NHWC images in [0, 1]. Give
            `None` to evaluate the classifier alone, or a mapping from labels to functions or `None` to compare several
            defences.
        logits: The classifier, as a function `logits(x)` from NHWC images in [0, 1] to logits of shape
            `(batch, classes)`. Give a random classifier as `logits(keys, x)`.
        images: The clean images, NHWC or NCHW, as uint8 or as floats in [0, 1]. The channel of grey images is repeated
            for colour models.
        labels: The true class of each image, as integers of shape `(batch,)`.
        **keywords: The settings of the attacks and the scoring, named as the flags of `jaxpure evaluate`. `attack`
            also accepts your own attack functions, and `attacked` accepts arrays. Give either in a mapping to label
            them. A `protocol` sets only the attack and the scoring, and leaves the purifier and the images as given.

    Returns:
        An `Evaluation`, whose `table` holds the accuracies. Read its `checks` and `warnings` before you report them.

    Raises:
        InputError: If an argument or a setting is not valid, or if no attack applies to any of the purifiers.

    Examples:
        This toy classifier predicts the brightest colour channel. A budget of 0.2 is enough to change that channel in
        every image.

        >>> import jaxpure, numpy as np
        >>> x = np.full((4, 8, 8, 3), 0.5, np.float32) + np.float32([0.1, 0, 0])
        >>> result = jaxpure.evaluate(None, lambda x: x.mean((1, 2)), x, [0] * 4, budget=0.2, iterations=4)
        >>> result.table.loc[0, ["scoring", "clean", "robust"]].tolist()
        ['mean', np.float64(1.0), np.float64(0.0)]
        >>> result.attacked["none", "auto", "auto"].shape
        (4, 8, 8, 3)
    """
    data = Dataset.from_arrays("The input", np.asarray(images), np.asarray(labels))
    given = with_default_attack(label_objects(keywords, ATTACKS, EvaluationOptions))
    options = with_protocol(EvaluationOptions, given, data=data.name, crop=data.image_size)
    by_label = purifier if isinstance(purifier, Mapping) else {"none" if purifier is None else UNNAMED: purifier}
    rows = [Named.labelled(label, purify, has_options=True) for label, purify in by_label.items()]
    purifiers = [open_purifier(variant, {}) for named in rows for variant in named.variants()]
    bare = [each.named.label for each in purifiers if method_of(each.named) == "none"]
    if unloaded := [each.named for each in purifiers if each.options.diffuses]:
        raise InputError(
            f"The purifier {unloaded[0]} needs a score model. Load it with jaxpure.load_purifier(name, score), and "
            "pass the result to evaluate."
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
