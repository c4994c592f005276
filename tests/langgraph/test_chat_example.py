"""`examples/chat.py`, served by two workers."""

import json
import os
import socket

import httpx
import pytest

from tests.conftest import REPO
from tests.helpers import damage


@pytest.fixture
def worker(spawn, store):
    def start(word_pause_s):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            process = spawn(
                *("-m", "uvicorn", "--app-dir", REPO / "examples", "chat:app"),
                *("--fd", listener.fileno(), "--log-level", "warning"),
                pass_fds=[listener.fileno()],
                env=os.environ | {"CASTORE_DIR": store.root, "WORD_PAUSE_S": str(word_pause_s)},
            )
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/users/"
        return process, httpx.Client(base_url=url, timeout=120, trust_env=False)

    return start


def events(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: "))


def words(response, attempt=None):
    found = events(response.iter_lines())
    return "".join(each["word"] for each in found if attempt in (None, each.get("attempt")))


@pytest.mark.slow
def test_a_turn_is_finished_by_the_other_worker_when_its_own_is_killed(store, worker):
    (doomed, slow), (_, quick) = worker(3600), worker(0)

    def send(chat, id, text, user="ada"):
        return quick.post(f"{user}/chats/{chat}/messages", json={"id": id, "text": text})

    assert words(send("a", "m-1", "remember I like tea")) == "I will remember that."
    assert words(send("a", "m-1", "remember I like tea")) == ""
    assert words(send("a", "m-1", "hello", user="bob")) == "You have told me: nothing yet."

    with slow.stream("POST", "ada/chats/b/messages", json={"id": "m-2", "text": "hi"}) as response:
        assert next(events(response.iter_lines())) == {"word": "You"}
        doomed.kill()
    assert words(quick.get("ada/chats/b/events"), attempt=2) == "You have told me: I like tea."
    assert quick.get("ada/chats/b").json() == ["hi", "You have told me: I like tea."]
    assert words(quick.get("ada/chats/b/events", headers={"Last-Event-ID": "13"})) == "tea."

    assert [*events(send("c", "m-3", "refund o-17").iter_lines())] == [
        {"questions": ["Refund o-17?"]}
    ]
    assert quick.post("ada/chats/c/answer", json={"approved": True}).status_code == 202
    assert words(quick.get("ada/chats/c/events")) == "o-17 is refunded."
    assert quick.post("ada/chats/c/answer", json={"approved": False}).status_code == 409
    assert quick.get("ada/chats/none/events").status_code == 404

    first = quick.get("ada/chats", params={"limit": 2}).json()
    rest = quick.get("ada/chats", params={"limit": 2, "cursor": first["cursor"]}).json()
    assert [each["chat"] for each in first["chats"] + rest["chats"]] == ["c", "b", "a"]
    assert (rest["cursor"], damage(store)) == (None, [])
