"""Choosing the guessed or stated settings of a job's models, and testing them on its images before it begins."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.contracts.channels import repeated
from jaxpure.data.dataset import Dataset
from jaxpure.inputs.classifier_guesses import ClassifierTest
from jaxpure.inputs.images import FittedSource
from jaxpure.inputs.scaling import scaled
from jaxpure.inputs.score_guesses import contest_score, images_to_test
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.inputs.user_functions import Opened
from jaxpure.models.adapters import Classifier, ScoreModel
from jaxpure.protocols import Logits, other_size


def contest_labels(
    test: ClassifierTest, fitted: FittedSource, stated_order: str | None, first_label: int | None
) -> None:
    """Test the labels against the other orders of the classes, and against counting them from 1."""
    orders = fitted.orders
    # Only if the source has all the classes is torchvision's order as likely as the natural one.
    is_open = not stated_order and fitted.order == "natural" and len(orders.numberings["natural"]) == test.classes
    for order in orders.numberings:
        flags = f"--class-order {order}"
        test.contest_labels(flags, orders.labels(order), is_stated=bool(stated_order), must_be_settled=is_open)
    labels = fitted.source.require_labels()
    if labels.min() > 0 and not (first_label or fitted.source.class_names):
        test.contest_labels("--first-label 1", labels - 1, is_stated=first_label is not None)


def contest_normalisation(test: ClassifierTest, model: Opened, built: Logits) -> None:
    """Test a normalisation that no file recorded.

    A user's module has no normalisation by default, and that counts as stated by the user.
    """
    if isinstance(built, Classifier) and {"mean", "std"} & {*built.guessed, *built.stated}:
        test.contest_normalisation((built.mean, built.std), is_stated=bool({"mean", "std"} & {*built.stated}))
    if isinstance(model, TorchModel) and model.stated_normalisation:
        test.contest_normalisation(model.stated_normalisation, is_stated=True)


def contest_scores(name: str, holder: Any, data: Dataset) -> None:
    """Test each `ScoreModel` in the pytree `holder` on a few of the images."""
    for score in jax.tree.leaves(holder, is_leaf=lambda node: isinstance(node, ScoreModel)):
        if isinstance(score, ScoreModel) and (score.guessed or score.stated):
            size = other_size(score, data.sides)
            images = jnp.asarray(data[: images_to_test(size or data.image_size)].floats())
            images = repeated(scaled(images, (size, size) if size else data.sides), score.channels)
            contest_score(name, score, np.asarray(images))
