"""Finding the ranges that a new value shares with earlier ones."""

from collections.abc import Callable, Sequence

Piece = tuple[int, int, int]  # source (0 for the new value itself), start, length

_NEEDLE_BYTES = 48
_TRUSTED_BYTES = 512  # a shorter match may be boilerplate, found far from where the text goes on
_MATCHES_MAX = 256
_NEAR_BYTES = 8 * 1024
_FAR_STRIDE = 512
_SEARCH_MIN_BYTES = 32 * 2**20


def diff(new: bytes, sources: Sequence[bytes]) -> list[Piece]:
    """Cover `new` with pieces, in order. Each source is tried on what those before it left."""
    pieces: list[Piece] = [(0, 0, len(new))]
    for number, source in enumerate(sources, 1):
        matcher = _Matcher(new, source, number)
        pieces = [
            found
            for piece in pieces
            for found in ([piece] if piece[0] else matcher.cover(piece[1], piece[1] + piece[2]))
        ]
    return pieces


class _Matcher:
    """Looks for a short needle of the new value in the old, and grows each hit both ways.

    After each miss the stride doubles, so a change costs a few searches whatever its size.
    """

    def __init__(self, new: bytes, old: bytes, number: int) -> None:
        self._new, self._old, self._view, self._number = new, old, memoryview(old), number
        self._cursor = 0
        self._matched = 0
        self._matches_left = _MATCHES_MAX
        self._search_left = max(_SEARCH_MIN_BYTES, 4 * len(old))

    def cover(self, start: int, stop: int) -> list[Piece]:
        pieces: list[Piece] = []
        done, probe, stride = start, start, 8
        while probe + _NEEDLE_BYTES <= stop and self._worth_going_on():
            found = self._find(self._new[probe : probe + _NEEDLE_BYTES], far=stride >= _FAR_STRIDE)
            if found < 0:
                probe, stride = probe + stride, stride * 2
                continue
            before = self._behind(probe, found, min(probe - done, found))
            length = before + self._ahead(probe, found, min(stop - probe, len(self._old) - found))
            if probe - before > done:
                pieces.append((0, done, probe - before - done))
            pieces.append((self._number, found - before, length))
            done = probe = probe - before + length
            self._matches_left -= 1
            if length >= min(_TRUSTED_BYTES, len(self._old) // 2):
                self._cursor, stride = found - before + length, 8
                self._matched += length
            else:
                probe, stride = probe + stride, stride * 2
        return pieces + self._cover_end(done, stop)

    def _worth_going_on(self) -> bool:
        unmatched = len(self._old) - self._matched
        return self._matches_left > 0 and self._search_left > 0 and unmatched >= _NEEDLE_BYTES

    def _cover_end(self, start: int, stop: int) -> list[Piece]:
        """The stride may have jumped over a shared ending."""
        size = len(self._old)
        shared = self._behind(stop, size, min(stop - start, size))
        shared = shared if shared >= _NEEDLE_BYTES else 0
        pieces = [(0, start, stop - start - shared), (self._number, size - shared, shared)]
        return [piece for piece in pieces if piece[2]]

    def _find(self, needle: bytes, far: bool) -> int:
        """Small edits leave the rest just ahead, so look everywhere only after several misses."""
        found = self._old.find(needle, self._cursor, None if far else self._cursor + _NEAR_BYTES)
        if found >= 0 or not far:
            return found
        self._search_left -= len(self._old)
        return self._old.find(needle, 0, self._cursor + len(needle))

    def _ahead(self, new_at: int, old_at: int, limit: int) -> int:
        new, old = self._new, self._view
        return _longest(
            lambda a, b: new.startswith(old[old_at + a : old_at + b], new_at + a), limit
        )

    def _behind(self, new_at: int, old_at: int, limit: int) -> int:
        new, old = self._new, self._view
        return _longest(
            lambda a, b: new.endswith(old[old_at - b : old_at - a], 0, new_at - a), limit
        )


def _longest(equal: Callable[[int, int], bool], limit: int) -> int:
    """The length of a shared run, by bisection. `equal(a, b)` compares that part of it."""
    if not limit or not equal(0, 1):
        return 0
    low, high = 1, limit
    for guess in (limit - 1, limit):  # a value that grew shares all of the old, or all but a `]`
        if low < guess <= high:
            low, high = (guess, high) if equal(low, guess) else (low, guess - 1)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if equal(low, middle) else (low, middle - 1)
    return low
