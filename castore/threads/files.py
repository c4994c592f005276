"""File trees as states: one value for each file, symlink and empty folder."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from castore.errors import Conflict, StorageError, UsageError
from castore.storage.content.packing import STREAM_MIN_BYTES, Encoded
from castore.storage.content.reading import Reader, Stored
from castore.system import host
from castore.text import count

Progress = Callable[[int], object]
FILE_TYPES = ("file", "executable", "symlink", "folder")
_READ_BYTES = 16 * 2**20


def _key(path: str) -> str:
    """A path as text. A byte that is not UTF-8 becomes `\\xNN`, and so does a backslash."""
    return os.fsencode(path).replace(b"\\", b"\\x5c").decode(errors="backslashreplace")


def _path(key: str) -> bytes:
    return re.sub(rb"\\x([0-9a-f]{2})", lambda m: bytes([int(m[1], 16)]), key.encode())


@contextmanager
def _touching(path: str, verb: str) -> Iterator[None]:
    """Errors on the user's own files must not be taken for the store's."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"can't {verb} {path}: {error.strerror}",
            hint="check that path, its permissions and the free space; the store is unchanged",
        ) from error


class Tree(Mapping[str, Encoded]):
    """Files by their relative path. Each is read only when its turn comes."""

    def __init__(
        self, paths: Sequence[str | os.PathLike[str]], skip: str, dereference: bool = False
    ) -> None:
        self._dereference = dereference
        self.size_bytes = 0
        self.progress: Progress = lambda _: None
        self._found: dict[str, tuple[str, os.stat_result]] = {}
        self._skip = os.stat(skip) if os.path.isdir(skip) else None
        for path in paths:
            if not isinstance(path, str | os.PathLike):
                raise UsageError(f"{path!r:.60} is not a path", hint="pass each path on its own")
        for given in [os.fspath(path) for path in paths]:
            name = os.path.normpath(given)
            if os.path.isabs(name) or name.split("/")[0] == "..":
                name = os.path.basename(os.path.abspath(name))
            self._walk(given, "" if name == "." else name)
        for key in self._found:
            if any(parent in self._found for parent in _parents(key)):
                raise _clash(key)

    def _walk(self, top: str, top_name: str) -> None:
        todo: list[tuple[str, str, tuple[os.stat_result, ...]]] = [(top, top_name, ())]
        while todo:
            path, name, above = todo.pop()
            with _touching(path, "read"):
                found = os.stat(path) if self._dereference or not above else os.lstat(path)
                if stat.S_ISDIR(found.st_mode):
                    if self._skip and os.path.samestat(found, self._skip):
                        continue
                    if any(os.path.samestat(found, folder) for folder in above):
                        raise UsageError(
                            f"{path} leads back to a folder that holds it",
                            hint="remove that link, or save links as links",
                        )
                    entries, above = sorted(os.listdir(path), reverse=True), (*above, found)
                    todo += [(os.path.join(path, e), os.path.join(name, e), above) for e in entries]
                    if entries or not name:
                        continue
            if stat.S_IFMT(found.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                raise UsageError(
                    f"{path} is a device, a pipe or a socket", hint="save only files and folders"
                )
            if not os.path.samestat(self._found.setdefault(_key(name), (path, found))[1], found):
                raise _clash(name)
            self.size_bytes += found.st_size if stat.S_ISREG(found.st_mode) else 0

    def warning(self) -> str:
        """Names the symlinks whose data an extracted copy would lack, if there are any."""
        links = [key for key, (_, found) in self._found.items() if stat.S_ISLNK(found.st_mode)]
        if not links:
            return ""
        saved = {".", *self._found, *(parent for key in self._found for parent in _parents(key))}
        loose = [key for key in links if not self._stays_within(key, saved)]
        if not loose:
            return ""
        shown = ", ".join(loose[:3]) + (", ..." if loose[3:] else "")
        return (
            f"what {count(len(loose), 'link')} point{'s' * (len(loose) == 1)} to is not saved "
            f"({shown}); --dereference, or dereference=True, saves the data in place of each link"
        )

    def _stays_within(self, key: str, saved: set[str]) -> bool:
        target = _key(os.fsdecode(b"".join(self[key].segments())))
        there = os.path.normpath(os.path.join(os.path.dirname(key), target))
        through_link = any(parent in self._found for parent in _parents(there))  # checked itself
        return there in saved or through_link

    def __len__(self) -> int:
        return len(self._found)

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __getitem__(self, key: str) -> Encoded:
        path, found = self._found[key]
        if stat.S_ISDIR(found.st_mode):
            return Encoded("folder", b"")
        if stat.S_ISLNK(found.st_mode):
            with _touching(path, "read"):
                return Encoded("symlink", os.readlink(os.fsencode(path)))
        kind = "executable" if found.st_mode & stat.S_IXUSR else "file"
        if found.st_size < STREAM_MIN_BYTES:
            return Encoded(kind, b"".join(self._read(path)))
        return Encoded(kind, partial(self._read, path))

    def _read(self, path: str) -> Iterator[bytes]:
        with _touching(path, "read"), open(path, "rb", buffering=0) as file:
            before = os.fstat(file.fileno())
            while block := file.read(min(_READ_BYTES, before.st_size + 4096)):
                self.progress(len(block))
                yield block
            after = os.fstat(file.fileno())
        if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
            raise Conflict(
                f"{path} changed while it was being read, so nothing was saved",
                hint="save it again once its writer has finished",
            )


def _parents(key: str) -> Iterator[str]:
    return (key[: match.start()] for match in re.finditer("/", key))


def _clash(name: str) -> UsageError:
    return UsageError(
        f"two of the paths would both be saved as, or inside, {name!r}",
        hint="save from a folder that holds both, by relative paths",
    )


def extract(
    reader: Reader, files: Mapping[str, Stored], target: str, overwrite: bool, progress: Progress
) -> None:
    """Write a tree under `target`. No stored name, and no symlink on the way, can lead outside."""
    paths = {key: _checked_path(key, stored) for key, stored in files.items()}
    for key, parts in paths.items():
        there = os.path.join(os.fsencode(target), *parts)
        is_folder = files[key].value.type == "folder" and os.path.isdir(there)
        if not overwrite and not is_folder and os.path.lexists(there):
            raise Conflict(
                f"{os.fsdecode(there)} already exists",
                hint="extract into an empty folder, or pass --force to replace files",
            )
    with _touching(target, "write"):
        os.makedirs(target, exist_ok=True)
    for key, parts in paths.items():
        stored = files[key]
        folders = parts if stored.value.type == "folder" else parts[:-1]
        with _touching(os.path.join(target, key), "write"), _descend(target, folders) as folder:
            if stored.value.type != "folder":
                _write(reader, stored, folder, parts[-1], progress)


def _checked_path(key: str, stored: Stored) -> list[bytes]:
    if stored.value.type not in (*FILE_TYPES, "bytes"):
        raise UsageError(
            f"{key!r} is a Python value, not a file", hint="`castore cat` prints such a value"
        )
    parts = _path(key).split(b"/")
    if any(part in (b"", b".", b"..") or b"\0" in part for part in parts):
        raise UsageError(
            f"{key!r} would be written outside the target folder, so nothing was extracted",
            hint="`castore cat` prints that one value",
        )
    return parts


@contextmanager
def _descend(target: str, folders: list[bytes]) -> Iterator[int]:
    fd = os.open(target, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in folders:
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=fd)
            parent, fd = fd, os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            os.close(parent)
        yield fd
    finally:
        os.close(fd)


def _write(reader: Reader, stored: Stored, folder: int, name: bytes, progress: Progress) -> None:
    """Under a temporary name first, so that a damaged value never leaves half a file."""
    temp = f".castore-{host.token()}".encode()
    try:
        if stored.value.type == "symlink":
            os.symlink(reader.read(stored), temp, dir_fd=folder)
        else:
            mode = 0o777 if stored.value.type == "executable" else 0o666
            fd = os.open(temp, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)
            with open(fd, "wb") as file:
                for part in reader.stream(stored):
                    progress(file.write(part))
        os.rename(temp, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(temp, dir_fd=folder)
        raise
