"""The names of a classifier's classes, where its source tells them."""

from jaxpure.inputs.user_functions import Opened, UserFunction

CIFAR10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def class_names(classifier: Opened) -> tuple[str, ...] | None:
    """The class names of a named model, a timm or transformers model, or a model trained on class folders."""
    if isinstance(classifier, UserFunction):
        return None
    names = classifier.origin.get("classes")
    if names == "imagenet":
        from tensorflow_datasets.datasets.siscore.labels import IMAGENET_LABELS_LIST

        return tuple(synonyms.split(",")[0] for synonyms in IMAGENET_LABELS_LIST)
    return CIFAR10 if names == "cifar10" else names and tuple(names)
