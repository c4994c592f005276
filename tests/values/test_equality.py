"""Equal values have one normal form, and values that differ never share one."""

import collections
import dataclasses
import datetime as dt
import functools
import itertools
import os
import zoneinfo
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pydantic
import pytest
import pytz
from dateutil import tz
from hypothesis import given

import castore
from castore.values import decoding, encoding
from castore.values.equality import in_order, normal_form
from tests.helpers import python
from tests.values.test_codec import values


def form(value, stand_in=None):
    return normal_form(value, "it", stand_in)


def named(cls):
    return castore.register(cls, name="shop.Item")


@castore.register
@dataclasses.dataclass
class Options:
    depth: int = 1


def test_a_dataclass_may_gain_fields_with_defaults():
    before = form(named(dataclasses.make_dataclass("Old", ["id"]))("a"))

    @named
    @dataclasses.dataclass
    class New:
        id: str
        note: str = "none"
        price: float = 0
        tags: list = dataclasses.field(default_factory=list)
        sizes: dict = dataclasses.field(default_factory=lambda: {"s": set()})
        options: Options = dataclasses.field(default_factory=Options)

    assert form(New("a")) == form(New("a", "none", 0.0, [])) == before
    changed = [{"note": ""}, {"price": False}, {"tags": ()}, {"sizes": {}}, {"options": Options(2)}]
    assert len({before, *(form(New("a", **each)) for each in changed)}) == 6


def test_a_model_may_gain_fields_and_its_set_fields_do_not_count():
    before = form(named(pydantic.create_model("Old", id=(str, ...)))(id="a"))

    @named
    class New(pydantic.BaseModel, extra="allow"):
        id: str
        tags: list[str] = []
        _seen: int = 0

    assert form(New(id="a")) == form(New(id="a", tags=[])) == before
    (private := New(id="a"))._seen = 1
    assert len({before, form(private), form(New(id="a", tags=["x"])), form(New(id="a", b=1))}) == 4


def test_a_named_tuple_may_gain_fields():
    before = form(named(collections.namedtuple("Old", "id"))("a"))

    @named
    class New(NamedTuple):
        id: str
        count: int = 1

    assert form(New("a")) == before != form(New("a", 2))


def test_a_factory_with_an_effect_is_never_called():
    numbers = itertools.count()

    @named
    @dataclasses.dataclass
    class Ticket:
        a: int = dataclasses.field(default_factory=numbers.__next__)
        b: int = dataclasses.field(default_factory=lambda: next(numbers))

    assert form(Ticket()) != form(Ticket())
    assert next(numbers) == 4


@pytest.mark.parametrize("base", [object, pydantic.BaseModel])
def test_a_filled_cached_property_does_not_count(base):
    class Text(base):
        words: str

        @functools.cached_property
        def reader(self):
            return iter(self.words)

    text = named(dataclasses.dataclass(Text) if base is object else Text)(words="a")
    before, _ = form(text), text.reader
    assert form(text) == before


def test_layout_and_the_library_of_a_zone_do_not_count():
    array, noon = np.arange(600).reshape(20, 30), dt.datetime(2026, 7, 1, 12)
    assert form(array) == form(np.asfortranarray(array)) != form(array.reshape(30, 20))
    assert len({form(noon.replace(tzinfo=zone)) for zone in (dt.UTC, tz.UTC, pytz.utc)}) == 1
    paris = [noon.replace(tzinfo=make("Europe/Paris")) for make in (zoneinfo.ZoneInfo, tz.gettz)]
    assert {*map(form, paris)} == {form(pytz.timezone("Europe/Paris").localize(noon))}
    assert form({"a": 1, 2: {3, 4}}) == form({2: {4, 3}, "a": 1})


def test_the_padding_of_records_does_not_count():
    padded = np.dtype([("a", "u1"), ("b", "u4")], align=True)
    clean, dirty = np.zeros(2, padded), np.frombuffer(bytearray(b"?" * 16), padded)
    dirty["a"], dirty["b"] = 0, 0
    assert (form(dirty), form(dirty[0])) == (form(clean), form(clean[0]))
    dirty["b"] = 1
    assert form(dirty) != form(clean)


def test_values_that_a_step_could_tell_apart_differ():
    ordered = collections.OrderedDict
    different = [1, 1.0, True, "1", b"1", [1], (1,), {1}, Decimal(1), np.int64(1), np.array([1])]
    different += [ordered(a=1, b=2), ordered(b=2, a=1), {"$": "known", "v": "x"}]
    assert len({*map(form, different), form([], lambda _: "x")}) == len(different) + 1


@given(values)
def test_a_stored_value_has_the_same_form_when_loaded(value):
    assert form(decoding.decode(encoding.encode(value, "it"))) == form(value)


def test_a_stand_in_takes_the_place_of_an_object_before_it_is_walked():
    result, asked = [object()], []

    def known(value):
        asked.append(type(value))
        return "hash" if value is result else None

    value = {"a": (result, 1, "text", b"bytes", dt.date.min)}
    assert b'[{"$":"known","v":"hash"},1,' in form(value, known)
    assert asked == [dict, tuple, list]
    with pytest.raises(castore.Unstorable, match=r"it\['a'\]\[0\]\[0\]"):
        form(value)


def test_the_canonical_form_is_that_of_the_first_release():
    @named
    class Item(pydantic.BaseModel):
        id: int = 1
        _seen: int = 0

    value = [Item(), Options(), np.ones((2, 2), "u1").T, collections.OrderedDict(b=1, a=2)]
    assert encoding.canonical(value, "it").decode() == (
        '[{"$":"object","class":"shop.Item","v":{"__private__":{"_seen":0},"__unset__":["id"],'
        '"id":1}},{"$":"object","class":"tests.values.test_equality.Options","v":{"depth":1}},'
        '{"$":"ndarray","layout":{"dtype":"|u1","fortran":true,"shape":[2,2]},"v":"AQEBAQ=="},'
        '{"$":"ordereddict","v":{"a":2,"b":1}}]'
    )


def test_numbers_and_strings_are_in_their_natural_order():
    assert in_order({10, 9.5, -1, Decimal(2)}) == [-1, 2, 9.5, 10]
    assert in_order(frozenset({"b", "a b", "a"})) == ["a", "a b", "b"]


def test_a_mixed_set_has_one_order_in_every_process():
    script = """if 1:
        from castore.values.equality import in_order
        print(in_order({"a", "b", None, 1, float("nan"), ("c", "d"), frozenset("e"), b"f"}))
    """
    runs = [python("-c", script, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"]
    assert runs[0].stdout == runs[1].stdout
