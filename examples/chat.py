"""A chat service with streaming, an approval, memory and a paged list of conversations.

Start any number of workers on one folder. Kill one in mid-turn, and another finishes the turn.
The model is scripted, so this needs no key. It needs LangGraph, FastAPI and uvicorn, and it leaves
signing in to you.

    uvicorn --app-dir examples chat:app --workers 2

    chat=localhost:8000/users/ada/chats
    curl -N $chat/1/messages --json '{"id": "m-1", "text": "remember I like tea"}'
    curl -N $chat/2/messages --json '{"id": "m-2", "text": "refund o-17"}'
    curl $chat/2/answer --json '{"approved": true}'
    curl -N $chat/2/events
    curl "$chat?limit=1"
"""

import asyncio
import json
import logging
import os
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

from fastapi import Body, FastAPI, Header, Query
from fastapi.responses import JSONResponse, StreamingResponse
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import interrupt

import castore
import castore.langgraph
from castore.langgraph import CastoreSaver, CastoreStore

WORD_PAUSE_S = float(os.environ.get("WORD_PAUSE_S", "0.1"))


@dataclass
class Context:
    user: str


async def say(text: str) -> AIMessage:
    """Stands in for a model: it streams the text that it is given, a word at a time."""
    async for word in GenericFakeChatModel(messages=iter([text])).astream(""):
        id = word.id
        await asyncio.sleep(WORD_PAUSE_S)
    return AIMessage(text, id=id)


async def reply(state: MessagesState, runtime: Runtime[Context]):
    message, memory, notes = state["messages"][-1], runtime.store, (runtime.context.user, "notes")
    verb, _, rest = message.text.partition(" ")
    if verb == "remember":
        await memory.aput(notes, message.id, {"text": rest})  # by id, so a retry adds no second
        text = "I will remember that."
    elif verb == "refund":
        text = f"{rest} is refunded." if interrupt(f"Refund {rest}?") else "That was declined."
    else:
        known = [item.value["text"] for item in await memory.asearch(notes)]
        text = f"You have told me: {'; '.join(known) or 'nothing yet'}."
    return {"messages": [await say(text)]}


store = castore.Store(os.environ.get("CASTORE_DIR", "work"))
builder = StateGraph(MessagesState, Context).add_node(reply).add_edge(START, "reply")
graph = builder.compile(CastoreSaver(store, labels=["user"]), store=CastoreStore(store))
agent = castore.langgraph.handler("chat", graph)


async def keep_beating():
    """Finish the turns that were answered, left by their client, or whose worker died.

    A larger service leaves this to `castore daemon`.
    """
    while True:
        try:
            await asyncio.to_thread(store.beat, [agent])
        except castore.Error:
            logging.exception("a beat failed")
        await asyncio.sleep(0.5)


@asynccontextmanager
async def lifespan(_):
    beats = asyncio.create_task(keep_beating())
    yield
    beats.cancel()


app = FastAPI(lifespan=lifespan)


@app.exception_handler(castore.Error)
def refuse(_, error):
    codes = {castore.NotFound: 404, castore.Conflict: 409, castore.UsageError: 400}
    return JSONResponse({"error": error.message}, codes.get(type(error), 500))


def event(id=None, **data):
    return ("" if id is None else f"id: {id}\n") + f"data: {json.dumps(data)}\n\n"


@app.post("/users/{user}/chats/{chat}/messages")
def send(user: str, chat: str, id: Annotated[str, Body()], text: Annotated[str, Body()]):
    """Run a turn here, and stream its words. Sending the same `id` again starts nothing."""

    async def events():
        words = store.astream(
            agent,
            {"messages": [{"role": "user", "content": text, "id": id}]},
            thread=f"{user}/{chat}",
            turn=id,
            if_busy="enqueue",
            stream_mode="messages",
            config={"metadata": {"user": user}},
            context=Context(user),
        )
        try:
            async with aclosing(words):
                async for word, _ in words:
                    yield event(word=word.text)
        except castore.Waiting as waiting:
            yield event(questions=[question.payload for question in waiting.questions])

    return StreamingResponse(events(), media_type="text/event-stream")


@app.get("/users/{user}/chats/{chat}/events")
def follow(user: str, chat: str, last_event_id: Annotated[int, Header(ge=0)] = 0):
    """The latest turn's words, from any worker. When `attempt` rises, the reply starts over."""
    thread = store.thread(f"{user}/{chat}")
    thread.info()  # raises NotFound while there is still time to say 404

    async def events():
        async for chunk in thread.afollow(after=last_event_id):
            yield event(chunk.offset, word=chunk.value[0].text, attempt=chunk.attempt)

    return StreamingResponse(events(), media_type="text/event-stream")


@app.post("/users/{user}/chats/{chat}/answer", status_code=202)
def answer(user: str, chat: str, approved: Annotated[bool, Body(embed=True)]):
    store.thread(f"{user}/{chat}").answer("interrupt", approved, by=user)


@app.get("/users/{user}/chats/{chat}")
def transcript(user: str, chat: str):
    state = graph.get_state({"configurable": {"thread_id": f"{user}/{chat}"}})
    return [message.text for message in state.values.get("messages", [])]


@app.get("/users/{user}/chats")
def chats(user: str, limit: Annotated[int, Query(ge=1, le=100)] = 30, cursor: str | None = None):
    page = store.threads(labels={"user": user}, order="-updated", limit=limit, cursor=cursor)
    found = [{"chat": each.name.partition("/")[2], "status": each.status} for each in page]
    return {"chats": found, "cursor": page.cursor}
