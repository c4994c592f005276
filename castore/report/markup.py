"""HTML built so that text can only ever be text."""

from collections.abc import Iterable
from html import escape

from castore.text import printable


class Markup(str):
    """HTML that has been built here. Any other string is escaped where it is used."""


Child = str | int | None | Iterable["Child"]


def _html(child: Child) -> str:
    if isinstance(child, Markup):
        return child
    if isinstance(child, str | int):
        return escape(printable(str(child), keep="\n\t"))
    return "".join(map(_html, child or ()))


def tag(name: str, *children: Child, **attributes: str | None) -> Markup:
    """An element. A trailing underscore is dropped from an attribute's name, as in `class_`."""
    given = "".join(
        f' {k.rstrip("_")}="{_html(v)}"' for k, v in attributes.items() if v is not None
    )
    return Markup(f"<{name}{given}>{_html(children)}</{name}>")


def table(head: Iterable[str], rows: Iterable[Iterable[Child]], kind: str) -> Markup:
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    heading = tag("thead", tag("tr", (tag("th", title) for title in head)))
    return tag("div", tag("table", heading, tag("tbody", body), class_=kind), class_="scroll")


def badge(status: str) -> Markup:
    return tag("span", status, class_=f"badge {status}")
