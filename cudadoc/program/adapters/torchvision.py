"""What cudadoc knows of torchvision: its detectors, and its datasets of labelled pictures."""

from ..objects import peek

DETECTORS = r"torchvision[/\\]models[/\\]detection"  # the files of the models that keep class 0 for the background
LABEL_LISTS = ("targets", "labels")  # the attributes in which its datasets keep a label for each sample


def is_labelled_dataset(value: object) -> bool:
    return peek.package_of(type(value)) == "torchvision" and "target_transform" in peek.attributes(value)
