"""A directory as a tar archive.

What is unpacked was written by a hostile guest. Every parent of what is written is a real directory under the root, and
every name is put in place by a rename, which replaces a link rather than following it.
"""

import math
import os
import shutil
import tarfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import IO, Any, cast

from .errors import TorporError
from .records import Transferred

_MAX_DEPTH = 256
_MAX_HEADER_BYTES = 64 * 1024


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A free name that becomes `path` if all goes well."""
    draft = path.with_name(f".torpor-{uuid.uuid4()}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def create(path: Path, mode: int) -> IO[bytes]:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode & 0o777))


def pack(root: Path, archive: IO[bytes], tally: Transferred) -> None:
    def count(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if entry.isdev():
            tally.skipped.append(entry.name.removeprefix("./"))
            return None
        tally.files += entry.isfile() or entry.islnk()
        tally.bytes += entry.size
        return entry

    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        # Not the directory itself, whose owner and mode are to stay as they are.
        for path in root.iterdir():
            tar.add(path, f"./{path.name}", filter=count)


def _refusal(name: str, why: str) -> TorporError:
    return TorporError("guest_error", f"Cannot download {name[:200]!r}: {why}.")


def _parts_of(name: str) -> tuple[str, ...]:
    path = PurePath(name)
    if path.anchor or ".." in path.parts:
        raise _refusal(name, "it is outside the directory")
    if len(path.parts) > _MAX_DEPTH:
        raise _refusal(name, f"it is more than {_MAX_DEPTH} directories deep")
    return path.parts


def _stays_inside(target: str, depth: int) -> bool:
    """A `..` after a name could climb out by way of another link, so only leading ones are allowed."""
    path = PurePath(target)
    climbs = path.parts.count("..")
    return bool(target) and not path.anchor and climbs <= depth and ".." not in path.parts[climbs:]


def _enter(root: Path, parts: tuple[str, ...], mode: int = 0o777) -> Path:
    for part in parts:
        root /= part
        with suppress(FileExistsError):
            root.mkdir(mode & 0o777 | 0o700)
        if root.is_symlink() or not root.is_dir():
            raise _refusal("/".join(parts), f"{root} is not a directory")
    return root


def _locate(root: Path, name: str) -> Path:
    if not (parts := _parts_of(name)):
        raise _refusal(name, "it has no name")
    return _enter(root, parts[:-1]) / parts[-1]


def _place(root: Path, tar: tarfile.TarFile, entry: tarfile.TarInfo, tally: Transferred) -> None:
    parts = _parts_of(entry.name)
    if entry.isdir():
        _enter(root, parts, entry.mode)
    # A few bytes of a sparse entry could fill the disk.
    elif entry.isfile() and not entry.issparse() and (content := tar.extractfile(entry)):
        with draft_of(_locate(root, entry.name)) as draft:
            with create(draft, entry.mode) as file:
                shutil.copyfileobj(content, file)
            os.utime(draft, (entry.mtime, entry.mtime))
        tally.files += 1
        tally.bytes += entry.size
    elif entry.issym() and _stays_inside(entry.linkname, len(parts) - 1):
        with draft_of(_locate(root, entry.name)) as draft:
            draft.symlink_to(entry.linkname)
    # A second name for a symlink would, at another depth, lead somewhere else.
    elif entry.islnk() and not (source := _locate(root, entry.linkname)).is_symlink() and source.is_file():
        with draft_of(_locate(root, entry.name)) as draft:
            draft.hardlink_to(source)
        tally.files += 1
    else:
        tally.skipped.append("/".join(parts))


class _Bounded:
    """tarfile reads all of an entry's headers into memory, and makes many copies of some."""

    def __init__(self, archive: IO[bytes]) -> None:
        self._read, self.seek, self.tell, self.seekable = archive.read, archive.seek, archive.tell, archive.seekable
        self.room: float = _MAX_HEADER_BYTES

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.room:
            raise tarfile.ReadError("an entry has over 64 KiB of headers")
        self.room -= size
        return self._read(size)


def unpack(archive: IO[bytes], root: Path, tally: Transferred) -> None:
    source = _Bounded(archive)
    try:
        with tarfile.open(fileobj=cast(IO[bytes], source), mode="r:") as tar:
            reached = -1
            while entry := tar.next():
                # tarfile keeps every entry, each with a copy of these.
                if tar.pax_headers:
                    raise tarfile.ReadError("it has a global header")
                cast(Any, tar).members.clear()
                # In some versions of Python, a negative size sends tarfile round in circles.
                if entry.size < 0 or entry.offset_data <= reached:
                    raise tarfile.ReadError("an entry has a negative size")
                reached = entry.offset_data
                source.room = math.inf
                _place(root, tar, entry, tally)
                source.room = _MAX_HEADER_BYTES
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as cause:
        raise _refusal(".", f"the guest sent a broken archive ({cause})") from cause
