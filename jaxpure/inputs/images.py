"""Fitting a data set to its classifier: the classifier's own crop, and its numbers for the classes."""

import dataclasses
import itertools
from typing import NamedTuple, cast

import numpy as np

from jaxpure.data.cropping import Cropped, Cropping
from jaxpure.data.dataset import Dataset
from jaxpure.input_warnings import warn_of_input
from jaxpure.inputs.class_orders import ClassOrders
from jaxpure.inputs.user_functions import Opened, UserFunction


class FittedSource(NamedTuple):
    """A whole `source` with its labels in that `order`, which is one of the `orders`."""

    source: Dataset
    orders: ClassOrders
    order: str


class Begun(NamedTuple):
    """The `digest` of the data with which a run was started, and whether the user stated the order of its classes."""

    digest: str
    was_order_stated: bool


def _with_own_crop(source: Dataset, classifier: Opened) -> Dataset:
    cropping = None if isinstance(classifier, UserFunction) else classifier.origin.get("cropping")
    if not (cropping and isinstance(source.images, Cropped)) or Cropping(**cropping) == source.images.cropping:
        return source
    images = dataclasses.replace(source.images, cropping=Cropping(**cropping))
    return dataclasses.replace(source, images=cast(np.ndarray, images))


def _as_begun(source: Dataset, orders: ClassOrders, stated_order: str | None, begun: Begun) -> FittedSource | None:
    """Find the crop and the class order that give the source the digest which a run folder stored, if any do."""
    possible_orders = [orders.chosen(stated_order)] if stated_order else orders.numberings
    for images, order in itertools.product((orders.source.images, source.images), possible_orders):
        candidate = dataclasses.replace(orders.numbered(order), images=images)
        if candidate.digest() != begun.digest:
            continue
        if images is not orders.source.images:
            warn_of_input(
                "This run was started with ImageNet's standard crop and continues to use it, although the classifier "
                "specifies a different crop."
            )
        is_default = not orders.doubt and orders.numberings[order] == orders.numberings[orders.chosen(None)]
        if not (is_default or stated_order or begun.was_order_stated):
            warn_of_input(
                f"This run was started with the classes of {source.name} numbered from 0 in their own order, and "
                "continues to use those labels. They may differ from the classifier's numbering. A run in a new "
                "folder would match the classes by name."
            )
        return FittedSource(candidate, orders, order)
    return None


def fitted_to(
    classifier: Opened, classes: int, source: Dataset, stated_order: str | None, begun: Begun | None
) -> FittedSource:
    """Crop and label a whole source for a classifier that has this many `classes`.

    A run that is already `begun` keeps its crop, and also keeps its class order unless the user states another.
    """
    orders = ClassOrders.of(_with_own_crop(source, classifier), classifier, classes)
    has_choice = orders.source is not source or len(orders.numberings) > 1 or orders.doubt
    if begun and has_choice and (as_begun := _as_begun(source, orders, stated_order, begun)):
        return as_begun
    order = orders.chosen(stated_order)
    return FittedSource(orders.numbered(order), orders, order)
