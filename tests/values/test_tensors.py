"""Tensors keep their memory format, their attributes, and the memory that they share."""

import threading

import pytest

import castore
from castore.values import decoding, encoding, inert
from castore.values.equality import normal_form
from castore.views import rendering
from tests.values.test_mutation import both

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def back(value):
    plain = encoding.encode(value, "it")
    assert rendering.compact(inert.view_encoded(plain))
    return decoding.decode(plain)


def test_tied_weights_stay_tied_and_are_stored_once(torch):
    def net():
        layers = torch.nn.Embedding(100, 64), torch.nn.Linear(64, 100, bias=False)
        layers[1].weight = layers[0].weight
        return torch.nn.Sequential(*layers)

    state, twin = net().state_dict(), net()
    twin.load_state_dict(back(state), assign=True)
    assert twin[0].weight.data_ptr() == twin[1].weight.data_ptr()
    assert torch.equal(twin[1].weight, state["0.weight"])
    assert len(encoding.encode(state, "it").data) < 100 * 64 * 4 + 1000


def test_a_tensor_that_appears_twice_is_one_tensor(torch):
    weight = torch.nn.Parameter(torch.ones(3))
    first, (second,), equal = back([weight, (weight,), weight.detach().clone()])
    assert first is second
    assert equal.data_ptr() != first.data_ptr()


@pytest.mark.parametrize(
    "views",
    [
        lambda t: [t, t.T, t[1], t[:, 2], t[3, 3], t[0].expand(4, 8)],
        lambda t: [t[0].expand(4, 8), t[:, 1], t[2:], t],
        lambda t: [t.view(-1)[3:30], t.view(-1)[21:], t[:1]],
        lambda t: [t.view(-1).view(dtype=t.byte().dtype)[7:50], t[1:], t[:0]],
        lambda t: [t[:, ::2], t[:, 1::2], t[:, :2]],
    ],
)
def test_views_of_one_memory_see_each_others_writes(torch, views):
    loaded = back(saved := views(torch.randn(6, 8)))
    for at in range(len(saved)):
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
        for each in (saved[at], loaded[at]):
            each[tuple(slice(None if stride else 1) for stride in each.stride())].fill_(at + 1)
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


def test_a_small_slice_does_not_bring_its_base_along(torch):
    base = torch.zeros(1000, 1000)
    assert len(encoding.encode([base[0, :5], base[-1, :5]], "it").data) < 300
    assert back(base[:, 0]).untyped_storage().nbytes() == 4000


def test_memory_formats(torch):
    last = torch.randn(4, 3, 8, 8).to(memory_format=torch.channels_last)
    pointwise = torch.randn(4, 3, 1, 1).to(memory_format=torch.channels_last)
    volume = torch.randn(2, 3, 4, 5, 6).to(memory_format=torch.channels_last_3d)
    for tensor in (last, pointwise, volume, torch.randn(3, 50).T, torch.randn(3, 1, 2)):
        assert back(tensor).stride() == tensor.stride()
        assert torch.equal(back(tensor), tensor)
    assert back(last[:, :, ::2]).is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(back(row := torch.randn(3).expand(2, 3)), row)


def test_attributes(torch):
    weight = torch.nn.Parameter(torch.ones(100))
    plain = normal_form(weight, "it")
    weight.no_decay, weight.mask = True, torch.arange(100)
    loaded, after = back([weight, torch.zeros(100)])
    assert (loaded.no_decay, loaded.mask.tolist()) == (True, list(range(100)))
    assert not after.any()
    assert normal_form(weight, "it") != plain
    weight.lock = threading.Lock()
    with pytest.raises(castore.Unstorable, match=r"it\.__dict__\['lock'\].*\n.*detach"):
        back(weight)


def test_attributes_that_a_step_sets_are_put_back(torch):
    def step(weight, kept):
        weight.frozen = True
        kept.append(torch.ones(100))
        kept[0].mask = torch.arange(100)

    live, replayed = both(step, lambda: {"weight": torch.ones(2), "kept": []})
    assert normal_form(replayed, "it") == normal_form(live, "it")
    assert (replayed["weight"].frozen, replayed["kept"][0].mask[-1]) == (True, 99)


def test_digests_do_not_depend_on_formats_or_ties(torch):
    tensor = torch.randn(2, 3, 4, 5)
    last = tensor.to(memory_format=torch.channels_last)
    for form in (encoding.canonical, normal_form):
        assert form([tensor, tensor], "it") == form([last, tensor.clone()], "it")


def test_small_types(torch):
    values = [torch.bfloat16, torch.Size([2, 3]), torch.device("cuda:1"), torch.__version__]
    values += [torch.channels_last, torch.Size()]
    assert [(type(each), each) for each in back(values)] == [(type(each), each) for each in values]


@pytest.mark.parametrize(
    "text",
    [
        '{"$":"torch.dtype","v":"load"}',
        '{"$":"tensor","layout":{"dtype":"uint8","shape":[2]}}',
        '{"$":"tensor","layout":{"dtype":"uint8","shape":[2],"again":0}}',
        '{"$":"tensor","layout":{"dtype":"uint8","shape":[2],"strides":[9]},"v":"AAA="}',
        '{"$":"tensor","layout":{"dtype":"uint8","shape":[2],"strides":[1],"memory":[0,2,1]}}',
    ],
)
def test_a_layout_that_makes_no_sense_is_damage(torch, text):
    with pytest.raises(castore.Damaged):
        decoding.decode(encoding.Encoded("json", text.encode()))
