"""Instances of registered classes come back as they were, or are refused."""

import abc
import collections
import dataclasses
import functools
import itertools
import pickle
from typing import Generic, TypeVar

import pydantic
import pytest

import castore
from castore.values import decoding, encoding, registry

T = TypeVar("T")


def back(value):
    return decoding.decode(encoding.encode(value, "it"))


def stored(text):
    return decoding.decode(encoding.Encoded("json", text.encode()))


@castore.register
class Tags(pydantic.RootModel[list[str]]):
    pass


@castore.register
class Detection(pydantic.BaseModel, extra="allow", frozen=True):
    cls: int
    self: int = 0
    values: list[int] = pydantic.Field([], alias="cls_values")


@castore.register(name="shop.Chat")
class Chat(pydantic.BaseModel):
    messages: list[str]
    _turns: int = 0

    def model_post_init(self, _):
        self.messages.insert(0, "system")
        self.__dict__["number"] = next(NUMBERS)

    @functools.cached_property
    def reader(self):
        return iter(self.messages)


NUMBERS = itertools.count()


@pytest.mark.parametrize(
    "model", [Tags(["a"]), Detection(cls=1, _fields_set=2, cls_values=[3]), Chat(messages=["hi"])]
)
def test_pydantic_models(model):
    assert back(model) == model
    assert back(model).__getstate__() == model.__getstate__()


def test_model_post_init_does_not_run_again_and_caches_are_not_stored():
    chat = Chat(messages=[])
    chat._turns, _ = 3, chat.reader
    assert (back(chat).number, back(chat)._turns) == (chat.number, 3)
    assert next(NUMBERS) == chat.number + 1
    assert list(back(chat).reader) == ["system"]


def test_a_model_of_the_first_release_gets_what_model_post_init_sets_but_keeps_its_fields():
    chat = stored('{"$":"object","class":"shop.Chat","v":{"messages":["system","hi"]}}')
    assert (chat.messages, chat._turns, chat.number) == (["system", "hi"], 0, next(NUMBERS) - 1)


def test_a_model_may_gain_fields_and_private_attributes():
    old = castore.register(pydantic.create_model("Old", a=(int, ...)), name="shop.Grown")
    plain = encoding.encode(old(a=1), "it")

    @castore.register(name="shop.Grown")
    class New(pydantic.BaseModel):
        tags: list[str] = []
        a: int
        _seen: list = pydantic.PrivateAttr(default_factory=list)

    decoding.decode(plain).tags.append("not shared")
    assert decoding.decode(plain).__getstate__() == New(a=1).__getstate__()


def test_a_named_tuple_is_not_constructed_twice():
    @castore.register
    class Cents(collections.namedtuple("Cents", "cls amount")):
        def __new__(cls, kind, amount):
            return super().__new__(cls, kind, amount * 100)

    assert back(Cents("fee", 2)) == ("fee", 200)


def test_a_dataclass_keeps_the_slots_of_its_base():
    class Stamped:
        __slots__ = ("stamp",)

    row = castore.register(dataclasses.make_dataclass("Row", ["a"], bases=(Stamped,)))(1)
    row.stamp = 5
    assert (back(row), back(row).stamp) == (row, 5)


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: dataclasses.make_dataclass("Rows", [], bases=(list,))(), "its base, list"),
        (
            lambda: dataclasses.make_dataclass("Bad", [], bases=(Exception,))(),
            "its base, Exception",
        ),
        (lambda: Detection.model_construct(), "'cls' has no value"),
    ],
)
def test_what_would_not_load_is_refused(make, says):
    castore.register(type(value := make()))
    with pytest.raises(castore.Unstorable, match=says):
        back(value)


@pytest.mark.parametrize("form", [encoding.encode, encoding.canonical])
def test_an_error_in_encode_is_a_refusal_with_the_path(form):
    class Odd:
        def __repr__(self):
            raise RuntimeError

    castore.register(Odd, encode=lambda _: 1 / 0, decode=Odd)
    with pytest.raises(castore.Unstorable, match=r"it\['a'\]\[0\].*Odd.*ZeroDivision") as caught:
        form({"a": [Odd()]}, "it")
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(castore.Unstorable, match="ZeroDivision"):
        form({Odd(): 1}, "it")


def test_an_error_in_a_library_is_a_refusal():
    import numpy as np

    overlapping = np.dtype({"names": ["a", "b"], "formats": ["i4", "i4"], "offsets": [0, 2]})
    with pytest.raises(castore.Unstorable, match="ndarray"):
        back(np.zeros(2, overlapping))


def test_a_family_covers_later_and_generic_subclasses():
    castore.register(pydantic.BaseModel, subclasses=True)

    class Box(pydantic.BaseModel, Generic[T]):
        item: T

    value = [Box[int](item=1), Box(item=Box[str](item="a"))]
    assert back(value) == value
    assert type(back(value)[0]) is Box[int]


def test_a_family_whose_base_has_no_fields():
    @castore.register(subclasses=True)
    class Event(abc.ABC):  # noqa: B024
        pass

    paid = dataclasses.make_dataclass("Paid", ["amount"], bases=(Event,))
    assert back(paid(3)) == paid(3)
    with pytest.raises(castore.Unstorable, match="encode="):
        back(type("Loose", (Event,), {})())
    dataclasses.make_dataclass("Twin", [], bases=(Event,))
    first, _second = (dataclasses.make_dataclass("Twin", [], bases=(Event,)) for _ in range(2))
    with pytest.raises(castore.Unstorable, match="two classes named"):
        back(first())


class Shape:
    def __init__(self, size):
        self.size = size


class Square(Shape):
    pass


@pytest.mark.parametrize(
    ("encode", "decode"), [(pickle.dumps, pickle.loads), (vars, lambda cls, state: cls(**state))]
)
def test_a_family_with_its_own_codec(encode, decode):
    castore.register(Shape, subclasses=True, encode=encode, decode=decode)
    assert [(type(s), s.size) for s in back([Shape(1), Square(2)])] == [(Shape, 1), (Square, 2)]


def test_a_decode_that_loses_the_subclass_is_refused_at_once():
    castore.register(Shape, subclasses=True, encode=lambda shape: shape.size, decode=Shape)
    with pytest.raises(castore.Unstorable, match=r"Square.*\nhint: write `decode\(cls, state\)`"):
        back(Square(1))


def test_a_stored_member_must_be_loaded_and_in_its_family(monkeypatch):
    castore.register(pydantic.BaseModel, name="models", subclasses=True)
    monkeypatch.delitem(registry.by_class, pydantic.BaseModel)
    for name in ("antigravity.Order", "tests.values.test_classes.Card"):
        with pytest.raises(castore.Unregistered, match="import the class"):
            stored(f'{{"$":"object","class":"{name}","family":"models","v":{{}}}}')


@dataclasses.dataclass
class Card:
    pass
