"""What a step changes in its arguments is put back, in place, in equal arguments."""

import collections
import copy
import dataclasses
import functools
import io
import pickle
import random
import threading

import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import castore
from castore.values import classes, decoding, inert
from castore.values.mutation import Watch, fingerprint, put_back
from castore.views import rendering


def changes_of(step, **arguments):
    watch = Watch(arguments)
    step(**arguments)
    return watch.changes()


def replay(changes, **arguments):
    put_back(arguments, decoding.decode(changes))


def both(step, make):
    """The arguments after the step itself, and after a replay of it."""
    live, replayed = make(), make()
    if changes := changes_of(step, **live):
        assert rendering.compact(inert.view_encoded(changes))
        replay(changes, **replayed)
    return live, replayed


def shape(value, seen=None):
    """A form in which types, order and which objects are the same object all count."""
    seen = {} if seen is None else seen
    if value is None or isinstance(value, int | float | str | bytes):
        return repr(value)
    if isinstance(value, tuple):
        return [type(value), *(shape(item, seen) for item in value)]
    if id(value) in seen:
        return seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, dict):
        return type(value), [shape(pair, seen) for pair in value.items()]
    if isinstance(value, list | collections.deque):
        return type(value), [shape(item, seen) for item in value]
    if isinstance(value, set | bytearray | np.ndarray):
        return type(value), sorted(map(repr, value)) if type(value) is set else repr(value)
    return type(value), shape(tuple(sorted(classes.attributes(value).items())), seen)


@castore.register
@dataclasses.dataclass(slots=True)
class Cell:
    item: object = None


@castore.register
class Cart(pydantic.BaseModel, validate_assignment=True, extra="allow"):
    item: object = None
    _notes: list = pydantic.PrivateAttr(default_factory=list)


class Scribbler:
    """Makes random structures, and random changes to them, from the objects that it knows."""

    def __init__(self, rng):
        self.rng, self.known = rng, []

    def key(self):
        return self.rng.choice(["a", "b", "$", 1, 1.0, 2, None, ("c", 3)])

    def value(self, depth=2):
        rng = self.rng
        if self.known and rng.random() < 0.3:
            return rng.choice(self.known)
        if not depth or rng.random() < 0.2:
            return rng.choice([0, 1, True, 1.0, "x", None, b"y" * 2000, rng.random()])
        items = [self.value(depth - 1) for _ in range(rng.randrange(4))]
        pairs = [(self.key(), item) for item in items]
        made = rng.choice(
            [
                items,
                tuple(items),
                collections.deque(items, rng.choice([None, 3])),
                dict(pairs),
                collections.OrderedDict(pairs),
                {key for key, _ in pairs},
                bytearray(len(items)),
                np.zeros((2, 6), order=rng.choice("CF")),
                Cell(items),
                Cart(item=tuple(items)),
            ]
        )
        self.known.append(made)
        return made

    def change(self, target):
        rng, new = self.rng, self.value()
        if isinstance(target, list | collections.deque):
            at = rng.randrange(len(target)) if target else None
            options = [lambda: target.append(new), target.reverse, lambda: rng.shuffle(target)]
            if target:
                options += [lambda: target.__setitem__(at, new), lambda: target.__delitem__(at)]
        elif isinstance(target, dict):
            key = self.key()
            options = [
                lambda: target.update({key: new}),
                lambda: target.pop(key, None),
                lambda: target.update({key: target.pop(key, new)}),
            ]
        elif isinstance(target, set):
            options = [lambda: target.add(self.key()), lambda: target.discard(self.key())]
        elif isinstance(target, bytearray):
            options = [lambda: target.append(7), target.reverse, target.clear]
        elif isinstance(target, np.ndarray):
            options = [lambda: target[rng.randrange(2)].fill(rng.random())]
        elif isinstance(target, Cell | Cart):
            options = [lambda: setattr(target, "item", new)]
        else:
            return
        rng.choice(options)()


@given(st.integers())
def test_random_changes_give_an_equal_structure_with_the_same_aliasing(seed):
    scribbler = Scribbler(rng := random.Random(seed))
    live = {"a": [scribbler.value(3)], "b": scribbler.value(3), "c": scribbler.value(3)}
    watch = Watch(live)
    shape(live, reachable := {})
    scribbler.known = [each for each in scribbler.known if id(each) in reachable] + [live["a"]]
    # The handler holds every object by another name, even one that the step takes out.
    held = list(scribbler.known)
    replayed, held_on_replay = copy.deepcopy((live, held))
    for _ in range(rng.randrange(6)):
        scribbler.change(rng.choice(held))
    if changes := watch.changes():
        put_back(replayed, decoding.decode(changes))
    assert shape((replayed, held_on_replay)) == shape((live, held))


def test_reading_is_no_change():
    def step(rows, text, array, cart):
        rows[0]["name"] = "".join(["a", "nn"])
        rows.sort(key=len)
        array += 0
        cart.model_dump()

    arguments = {"rows": [{"name": "ann"}], "text": "t", "array": np.ones(3), "cart": Cart()}
    assert changes_of(step, **arguments) is None


@pytest.mark.parametrize(
    "step",
    [
        lambda rows, index, array: rows.append({"n": -1}),
        lambda rows, index, array: rows.insert(0, rows.pop()),
        lambda rows, index, array: rows[1234].update(n=-1),
        lambda rows, index, array: index.update({7: index.pop(7), -1: rows}),
    ],
)
def test_a_small_change_to_something_long_is_stored_small(step):
    def make():
        rows = [{"n": n} for n in range(2000)]
        return {"rows": rows, "index": dict(enumerate(rows)), "array": np.ones(100_000)}

    live, replayed = both(step, make)
    assert shape(replayed) == shape(live)
    assert len(changes_of(step, **make()).data) < 300


def test_sorting_keeps_the_same_rows():
    def make():
        return [{"n": n % 7} for n in range(20)]

    rows, before = (rows := make()), list(rows)
    replay(changes_of(lambda rows: rows.sort(key=lambda row: row["n"]), rows=make()), rows=rows)
    assert [*map(id, rows)] == [*map(id, sorted(before, key=lambda row: row["n"]))]


def test_a_place_does_not_depend_on_the_order_of_a_dict():
    changes = changes_of(lambda d: d["k"].update(j=1), d={"a": {}, "k": {}})
    replay(changes, d=(other := {"k": {}, "a": {}}))
    assert other == {"a": {}, "k": {"j": 1}}


def test_objects_that_are_keys_or_members_of_a_set():
    node = castore.register(dataclasses.make_dataclass("Node", ["marks"], eq=False))

    def step(seen, scores):
        seen.discard(first := next(each for each in seen if each.marks == [1]))
        first.marks.append(3)
        scores[first] = scores.pop(next(iter(scores))) + 1

    _, replayed = both(step, lambda: {"seen": {node([1]), node([2])}, "scores": {node([]): 1}})
    assert [each.marks for each in replayed["seen"]] == [[2]]
    assert [(key.marks, score) for key, score in replayed["scores"].items()] == [([1, 3], 2)]


@pytest.mark.parametrize("view", [np.s_[:], np.s_[1:3], np.s_[:, ::2], np.s_[::-1]])
def test_a_change_through_a_view_reaches_its_base(view):
    def center(a):
        a -= a.mean()

    live, replayed = (np.arange(40_000.0).reshape(4, -1) for _ in range(2))
    replay(changes_of(center, a=live[view]), a=replayed[view])
    assert np.array_equal(replayed, live)


def test_only_the_changed_blocks_of_an_array_are_stored():
    changes = changes_of(lambda a: a.put(5, 1), a=np.zeros(1_000_000))
    assert len(changes.data) < 70_000


def test_a_view_that_the_step_made_is_a_view_on_replay():
    def step(a, kept):
        a.resize(3, 4)
        kept.append(a[1:, ::-2])

    live, replayed = both(step, lambda: {"a": np.arange(12), "kept": []})
    for each in (live, replayed):
        each["a"] *= 2
    assert shape(replayed) == shape(live)


def test_a_model_keeps_its_set_fields_extras_and_private_attributes():
    def step(cart):
        cart.item, cart.coupon = 1, "free"
        cart._notes.append("seen")

    live, replayed = both(step, lambda: {"cart": Cart()})
    assert replayed["cart"].__getstate__() == live["cart"].__getstate__()


class Tally:
    def __init__(self, counts, total=0):
        self.counts, self.total, self.label = list(counts), total, None

    def add(self, count):
        self.counts.append(count)
        self.total += count


@pytest.mark.parametrize(
    ("encode", "decode"),
    [(lambda t: (t.counts, t.total), lambda state: Tally(*state)), (pickle.dumps, pickle.loads)],
)
def test_a_class_with_its_own_codec_is_changed_in_place(encode, decode):
    castore.register(Tally, encode=encode, decode=decode)
    live, replayed = Tally([1]), Tally([1])
    live.label = replayed.label = "set by the handler"
    counts = replayed.counts
    replay(changes_of(lambda tally: tally.add(2), tally=live), tally=replayed)
    assert vars(replayed) == {"counts": [1, 2], "total": 2, "label": "set by the handler"}
    assert replayed.counts is counts


@pytest.mark.parametrize(
    ("step", "says"),
    [
        (lambda rows: rows[0].append(threading.Lock()), r"rows\[0\] .*lock"),
        (lambda rows: rows.append(cyclic()), "rows .*cycle"),
        (lambda rows: rows[1].resize(1, 2), r"rows\[1\] .*shape was changed"),
        (lambda rows: rows[2].update(b"more"), r"rows\[2\] .*can't change in place"),
    ],
)
def test_a_change_that_cannot_be_put_back_is_refused(step, says):
    import hashlib

    castore.register(type(hashlib.md5()), encode=lambda it: it.digest(), decode=hashlib.md5)
    with pytest.raises(castore.Unstorable, match=f"changed its argument {says}.*\nhint: "):
        changes_of(step, rows=[[], np.ones(2, object), hashlib.md5()])


@pytest.mark.parametrize("keys", [{float("nan")}, {(1, float("nan")): 2}])
def test_removing_a_key_that_equals_nothing_is_refused(keys):
    with pytest.raises(castore.Unstorable, match=r"argument keys .*NaN"):
        changes_of(lambda keys: keys.clear(), keys=keys.copy())


def cyclic():
    (loop := []).append(loop)
    return loop


@pytest.mark.parametrize("other", [{"k": [1]}, {}, {"k": 5}])
def test_arguments_that_are_not_as_they_were_diverge(other):
    changes = changes_of(lambda d: d["k"].pop(), d={"k": [1, 2]})
    with pytest.raises(castore.Diverged, match="argument d, which is not now as it was"):
        replay(changes, d=other)


class Memory:
    def __init__(self):
        self.facts, self.lock = [], threading.Lock()


class Agent:
    def __init__(self):
        self.lock, self.log, self.connection = threading.Lock(), io.StringIO(), None
        self.messages, self.script, self.calls = [], ["a", "b", "c"], 0
        self.memory, self.rng, self.pool = Memory(), random.Random(0), {}

    @functools.cached_property
    def parser(self):
        return iter(self.script)

    def talk(self):
        with self.lock:
            self.calls += 1
            self.messages.append(self.script.pop(0))
            self.memory.facts.append(self.rng.random())
            self.log.write("talked")

    def state(self):
        return self.calls, self.messages, self.script, self.memory.facts, self.rng.getstate()


def test_self_has_its_data_put_back_and_keeps_its_handles():
    live, replayed = Agent(), Agent()
    lock = replayed.lock
    replay(changes_of(Agent.talk, self=live), self=replayed)
    assert replayed.state() == live.state()
    assert replayed.lock is lock


def test_a_self_that_outlived_the_attempt_is_not_changed_twice():
    agent = Agent()
    recorded = [changes_of(Agent.talk, self=agent) for _ in range(2)]
    after = copy.deepcopy(agent.state())
    for each in (agent, (fresh := Agent()), fresh):
        for changes in recorded:
            replay(changes, self=each)
        assert each.state() == after


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_steps_that_overlapped_on_one_list_each_append_once(first_to_end):
    live, replayed, watches = Agent(), Agent(), []
    for message in "ab":
        watches.append(Watch({"self": live}))
        live.messages.append(message)
    for watch in (watches[first_to_end], watches[1 - first_to_end]):
        replay(watch.changes(), self=replayed)
    assert replayed.messages == ["a", "b"]


def test_what_self_makes_on_demand_is_left_for_the_new_process_to_make():
    def connect(self):
        self.connection, self.pool["eu"], self.store = io.BytesIO(), io.BytesIO(), Memory()
        self.calls += len(list(self.parser))

    live, replayed = Agent(), Agent()
    replay(changes_of(connect, self=live), self=replayed)
    assert (replayed.connection, replayed.pool, replayed.calls) == (None, {}, 3)
    assert changes_of(lambda self: setattr(self, "connection", io.BytesIO()), self=live) is None


@pytest.mark.parametrize(("name", "value"), [("model", iter([])), ("messages", io.BytesIO())])
def test_any_other_attribute_that_cannot_be_stored_is_refused(name, value):
    with pytest.raises(castore.Unstorable, match=rf"argument self.*{name}.*\n.*cached_property"):
        changes_of(lambda self: setattr(self, name, value), self=Agent())


def test_a_fingerprint_changes_with_the_value_and_not_with_its_caches():
    @castore.register
    @dataclasses.dataclass
    class Table:
        rows: dict

        @functools.cached_property
        def size(self):
            return len(self.rows)

    table = Table({"a": np.zeros(1000), "b": 1})
    seen = [fingerprint(table)]
    assert (table.size, fingerprint(table)) == (2, seen[0])
    for change in (
        lambda: table.rows["a"].put(999, 1),
        lambda: table.rows.update(a=table.rows.pop("a")),
        lambda: table.rows.update(b=True),
        lambda: table.rows.update(b=threading.Lock()),
    ):
        change()
        assert fingerprint(table) not in seen
        seen.append(fingerprint(table))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["RandomForestClassifier", "HistGradientBoostingClassifier"])
def test_fitting_a_scikit_learn_model_is_a_change_and_predicting_is_not(name):
    cls = getattr(pytest.importorskip("sklearn.ensemble"), name)
    castore.register(cls, encode=pickle.dumps, decode=pickle.loads)
    x = np.random.default_rng(0).normal(size=(60, 3))
    live, replayed = both(lambda model: model.fit(x, x[:, 0] > 0), lambda: {"model": cls()})
    assert np.array_equal(replayed["model"].predict_proba(x), live["model"].predict_proba(x))
    for model in (live["model"], replayed["model"], pickle.loads(pickle.dumps(live["model"]))):
        before = fingerprint(model)
        assert changes_of(lambda model: model.predict(x), model=model) is None
        assert fingerprint(model) == before


@pytest.mark.slow
def test_tensors_and_a_module_that_self_trains():
    torch = pytest.importorskip("torch")

    class Trainer:
        def __init__(self):
            torch.manual_seed(0)
            self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
            self.optimizer = torch.optim.Adam(self.net.parameters())

        def train(self):
            self.net(torch.arange(12.0).reshape(3, 4)).exp().sum().backward()
            self.optimizer.step()

    live, replayed = Trainer(), Trainer()
    for _ in range(2):
        replay(changes_of(Trainer.train, self=live), self=replayed)
    for each in (live, replayed):
        each.train()
    torch.testing.assert_close(replayed.net.state_dict(), live.net.state_dict(), rtol=0, atol=0)

    def step(base, column, other, kept):
        column.mul_(2)
        base.unsqueeze_(0)
        other.data = other.data.double()
        kept.append(base[0, 1])

    def make():
        base = torch.arange(6.0).reshape(2, 3)
        return {"base": base, "column": base[:, 1], "other": torch.ones(2), "kept": []}

    live, replayed = both(step, make)
    for each in (live, replayed):
        each["base"].add_(1)
    torch.testing.assert_close(replayed, live, rtol=0, atol=0)
