"""The values of pandas, polars, Arrow and `scipy.sparse`. Each library is imported only when met.

A library's module here takes one of its values apart into a class name and a storable state.
"""

from typing import Any, Protocol

from castore.errors import Error
from castore.values.tables import arrow, pandas, polars, sparse


class Family(Protocol):
    TAG: str

    def class_of(self, value: Any) -> str | None:
        """The name that a value is stored under, or None if it has no form."""

    def take_apart(self, value: Any, name: str, logical: bool) -> Any:
        """With `logical`, the state is only for comparing: equal values give equal states."""

    def build(self, name: str, state: Any) -> Any: ...

    def overwrite(self, value: Any, wanted: Any) -> None:
        """Make `value` equal to `wanted`, in place."""

    @property
    def MUTABLE(self) -> frozenset[str]: ...


_BY_PACKAGE: dict[str, Family] = {
    "pandas": pandas,
    "polars": polars,
    "pyarrow": arrow,
    "scipy": sparse,
}
BY_TAG = {family.TAG: family for family in _BY_PACKAGE.values()}


def identify(value: object) -> tuple[Family, str] | None:
    family = _BY_PACKAGE.get(str(type(value).__module__).partition(".")[0])
    name = family and family.class_of(value)
    return (family, name) if family and name else None


def build(tag: str, name: str, state: Any) -> Any:
    try:
        return BY_TAG[tag].build(name, state)
    except (Error, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own
        raise ValueError(f"a {name} that {tag} can't read: {error}") from error
