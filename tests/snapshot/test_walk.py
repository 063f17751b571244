"""Listing an object's children runs none of its code, and gives paths that lead to them."""

import collections
import dataclasses

from torch import nn

from cudadoc.program.objects.walk import children


def forbidden(*_):
    raise AssertionError("the object's own code ran")


class Touchy(dict):
    __iter__ = items = values = __len__ = __getattr__ = forbidden


@dataclasses.dataclass(slots=True)
class Point:
    x: list
    y: int


def test_each_step_leads_to_its_child():
    ordered = collections.OrderedDict(a=[], b=[])
    ordered.move_to_end("a")
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.ModuleDict({"a b": nn.ReLU(), "class": nn.ReLU()}))
    touchy = Touchy(key=[])
    touchy.note = []
    expected = [
        ([[], ()], ["[0]", "[1]"]),
        ({"a": [], (1, "b"): []}, ["['a']", "[(1, 'b')]"]),
        (ordered, ["['b']", "['a']"]),
        (touchy, ["['key']", ".note"]),
        (Point([], 2), [".x", ".y"]),
        (model, ["[0]", "[1]", ".training"]),
        (model[0], [".weight", ".training", ".in_features", ".out_features"]),
        (model[1], ["['a b']", "['class']", ".training"]),
        (Point, []),
    ]
    for value, steps in expected:
        found = children(value)
        assert [step for step, _ in found] == steps
        assert all(eval(f"value{step}", {"value": value}) is child for step, child in found)


def test_the_limit_applies_before_anything_is_listed():
    assert children([0] * 10**6, limit=2) == [("[0]", 0), ("[1]", 0)]
