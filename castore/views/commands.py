"""A suggested command as data: a shell gets it as a line to paste, and the console as a button."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from castore import text


@dataclass(frozen=True)
class Command:
    """`castore VERB THREAD ARGUMENT`, with `options` by name. A flag's value is true.

    `blanks` are the options that a person must fill in, each with what it is for.
    """

    verb: str
    thread: str | None = None
    argument: str | None = None
    options: dict[str, str | bool] = field(default_factory=dict)
    blanks: dict[str, str] = field(default_factory=dict)
    note: str = ""

    def line(self, program: str = "castore") -> str:
        given = self.options | {name: f"<{what}>" for name, what in self.blanks.items()}
        options = [
            f"--{name} {text.quoted(value)}" if isinstance(value, str) else f"--{name}"
            for name, value in given.items()
        ]
        if self.thread is None:
            return " ".join([program, self.verb, *options])
        if self.verb == "answer" and self.argument and not self.argument.startswith("-"):
            line = f"{text.command(self.verb, self.thread, *options)} {text.quoted(self.argument)}"
        else:
            line = text.command(self.verb, self.thread, *options, then=self.argument)
        return program + line.removeprefix("castore")


def fix(commands: Sequence[Command], program: str = "castore") -> str:
    """The first command, with its note and the others as a shell comment."""
    if not commands:
        return ""
    first, *others = commands
    notes = [first.note] * bool(first.note) + [f"{c.note}: {c.line(program)}" for c in others]
    return "  # ".join([first.line(program), *notes])
