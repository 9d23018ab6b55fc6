"""The names of a classifier's classes, where its source provides them, and those of the common data sets."""

from importlib import metadata

from jaxpure.inputs.user_functions import Opened, UserFunction

Aliases = list[tuple[str, ...]]
"""For each class, all its known names. The first name is the one to display."""

CIFAR10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_CIFAR100 = """
apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can castle
caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin elephant flatfish
forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle
mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake spider squirrel streetcar
sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip turtle wardrobe whale
willow_tree wolf woman worm
"""
_OTHER_NAMES = {"airplane": ("plane", "aeroplane"), "automobile": ("car",), "keyboard": ("computer_keyboard",)}


def _imagenet() -> Aliases:
    """Each class's synonyms and its synset, as tensorflow-datasets ships them."""
    from tensorflow_datasets.datasets.siscore.labels import IMAGENET_LABELS_LIST

    synsets = metadata.distribution("tensorflow-datasets").locate_file(
        "tensorflow_datasets/datasets/imagenet2012/labels.txt"
    )
    pairs = zip(IMAGENET_LABELS_LIST, synsets.read_text().split(), strict=True)
    return [(*synonyms.split(", "), synonyms, synset) for synonyms, synset in pairs]


def usual_classes(count: int) -> Aliases:
    """The classes of CIFAR-10, CIFAR-100 or ImageNet, whichever has `count` classes, or else an empty list."""
    if count == 1000:
        return _imagenet()
    return [(name, *_OTHER_NAMES.get(name, ())) for name in {10: CIFAR10, 100: _CIFAR100.split()}.get(count, ())]


def class_names(classifier: Opened) -> tuple[str, ...] | None:
    """The class names of a named model, a timm or transformers model, or a model trained on class folders."""
    if isinstance(classifier, UserFunction):
        return None
    names = classifier.origin.get("classes")
    if names == "imagenet":
        return tuple(aliases[0] for aliases in _imagenet())
    return CIFAR10 if names == "cifar10" else names and tuple(names)
