import os

import numpy as np
import pytest

from tests.helpers import rows

safetensors = pytest.importorskip("safetensors.numpy")


@pytest.fixture
def state(store):
    layers = [{"w": np.arange(6.0).reshape(2, 3).T}, {"w": np.array(2, "i4")}]
    state = {"model": {"layers": layers, "name": "tiny"}, "bias": np.ones(2, "f2"), "step": 1}
    store.thread("t").save(state, pin="p")
    store.thread("t").save({"step": 2})
    return state


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ([], ["bias", "model.layers.0.w", "model.layers.1.w"]),
        (["model"], ["layers.0.w", "layers.1.w"]),
        (["model", "layers", "1"], ["w"]),
        (["bias"], ["bias"]),
    ],
)
def test_tensors_are_named_from_the_key(cli, state, keys, names):
    cli("export", "t", "--at", "p", *(f"--key={key}" for key in keys), "-o", "f")
    assert sorted(safetensors.load_file("f")) == names


def test_the_items_are_exact_and_what_is_left_out_is_told(cli, state):
    (said,) = rows(cli("export", "t", "--at", 1, "--key", "model", "-o", "f", "--json"))
    assert (said["tensors"], said["left_out"]) == (2, ["name"])
    for name, array in safetensors.load_file("f").items():
        np.testing.assert_array_equal(
            array, state["model"]["layers"][int(name[7])]["w"], strict=True
        )


def test_a_refused_export_leaves_no_file_and_replaces_none(store, cli, state):
    assert "holds no tensor" in cli("export", "t", "-o", "f", code=2).stderr
    assert "'model'" in cli("export", "t", "--at", 1, "--key", "modl", "-o", "f", code=1).stderr
    assert "can't write" in cli("export", "t", "--at", 1, "-o", "no/f", code=1).stderr
    store.thread("t").save({"a": {"b": np.ones(1)}, "a.b": np.ones(1)})
    assert "both be named 'a.b'" in cli("export", "t", "-o", "f", code=2).stderr
    store.thread("t").save({"a": np.array(["text"])})
    assert "dtype" in cli("export", "t", "-o", "f", code=1).stderr
    assert os.listdir() == ["store"]
    cli("export", "t", "--at", 1, "-o", "f")
    assert "--force" in cli("export", "t", "--at", 1, "-o", "f", code=1).stderr
    cli("export", "t", "--at", 1, "-o", "f", "--force")
