"""How the names in a step's record are put together."""

FRESH, SPAWN, SEND = "fresh:", "spawn:", "send:"  # start the names of castore's own steps
SHARERS = "sharers"  # a record's value: the steps whose changes it may hold as well


def scope_of(slot: str) -> str:
    """The branch of `castore.map` that a slot is in. Names and keys have their slashes escaped."""
    return slot[: slot.rfind("/") + 1]


def item_of(slot: str) -> str:
    """The item of the outermost map that a slot is in."""
    return "/".join(slot.split("/")[:2]) if "/" in slot else ""
