"""Refusing an evaluation whose images, defence, attack and threat model do not go together."""

from collections.abc import Sequence

import numpy as np

from jaxpure.attacks.attacked_files import read_enough
from jaxpure.attacks.catalogue import Attack
from jaxpure.attacks.gradients import RACED, mode_named
from jaxpure.attacks.straight_through import straight_through
from jaxpure.contracts.outputs import Shape
from jaxpure.data.dataset import Dataset, is_grey
from jaxpure.data.pictures import to_bytes
from jaxpure.diffusion.noise import norms
from jaxpure.errors import InputError
from jaxpure.evaluation.combinations import Combination, refuse_if_none_applies, the_purifier
from jaxpure.evaluation.settings import EvaluationOptions
from jaxpure.evaluation.trials import why_not_differentiable
from jaxpure.inputs.attacks import attacks_by_label
from jaxpure.inputs.purifiers import PurifierSource
from jaxpure.protocols import Purify
from jaxpure.threats.base import exceeds_budget


def check_attacks(options: EvaluationOptions, purifiers: Sequence[PurifierSource]) -> None:
    """Before any model is loaded, refuse an attack that cannot be called, or that applies to none of the purifiers."""
    attacks = attacks_by_label(options.attack, options.attacked or (), options.target)
    outlines = {source.named.label: outline for source in purifiers if (outline := source.outline) is not None}
    if len(outlines) == len(purifiers):
        refuse_if_none_applies(outlines, attacks, options.gradient)


def check_selection(options: EvaluationOptions, selected: Dataset) -> None:
    """Before any model is loaded, refuse missing attacked images, and images that do not suit the threat model."""
    for source in options.attacked or ():
        read_enough(source, len(selected), options.threat_model())
    if not is_grey(selected.images):  # The models decide how many channels grey images have.
        check_images(options, selected)


def check_target(target: int | None, classes: int, data: Dataset) -> None:
    """Refuse a target that is not one of the classes, or that leaves no image to attack."""
    if target is None:
        return
    if target >= classes:
        raise InputError(f"--target is {target}, but the classifier's classes are numbered from 0 to {classes - 1}.")
    if (data.require_labels() == target).all():
        raise InputError(
            f"Every selected image already belongs to the target class {target}, so there is nothing to attack. "
            "Choose another --target, or other images."
        )


def check_images(options: EvaluationOptions, data: Dataset) -> None:
    """Refuse images that the threat model is not defined for."""
    if cause := options.threat_model().why_not_for(data.image_shape):
        raise InputError(cause)
    _check_rounding(options, data)


def _check_rounding(options: EvaluationOptions, data: Dataset) -> None:
    """Refuse to quantize where an L2 budget holds no 8-bit image. An L∞ budget of one pixel step always holds one."""
    if not (options.quantize and options.norm == "l2") or data.images.dtype == np.uint8:
        return
    distance = float(norms(to_bytes(data.images) / np.float32(255) - data.images).max())
    if exceeds_budget(distance, options.budget[0]):
        raise InputError(
            f"The images of {data.name} have more than 8 bits per value, and rounding to 8 bits alone changes one of "
            f"them by an L2 distance of {distance:.3g}, which exceeds the budget of {options.budget[0]:g}. Give 8-bit "
            "images, or leave out --quantize."
        )


def check_derivative(combination: Combination, attack: Attack, purify: Purify, shape: Shape) -> None:
    """Refuse a purifier that an attack needs to differentiate, if JAX cannot differentiate it."""
    gradient = combination.gradient
    if gradient == RACED or attack.black_box or attack.outside or not mode_named(gradient).differentiates_purifier:
        return
    if cause := why_not_differentiable(straight_through(purify) if gradient == "straight-through" else purify, shape):
        advice = "Use --gradient bpda" + (f" with an attack other than {combination.attack}" if attack.gradient else "")
        raise InputError(
            f"JAX cannot differentiate {the_purifier(combination.purifier)} ({cause}). {advice}, or use --attack auto."
        )
