"""Bodies, in and out, a piece at a time."""

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from contextlib import aclosing
from pathlib import Path

from ._io import Chunks, Io
from .options import Content

PIECE_BYTES = 2**20


def as_bytes(piece: str | bytes | bytearray) -> bytes:
    return piece.encode() if isinstance(piece, str) else bytes(memoryview(piece))


def is_whole(content: object) -> bool:
    """Whether it can be sent again, unlike a stream."""
    return isinstance(content, str | bytes | bytearray)


async def pieces_of(io: Io, content: Content) -> Chunks:
    if isinstance(content, str | bytes | bytearray):
        whole = content if isinstance(content, bytes) else as_bytes(content)
        for at in range(0, len(whole), PIECE_BYTES):
            yield whole[at : at + PIECE_BYTES]
    elif isinstance(content, AsyncIterable):
        async for piece in content:
            yield as_bytes(piece)
    else:
        # `read1` gives what a pipe has, without waiting for more.
        read = getattr(content, "read1", None) or getattr(content, "read", None)
        source: Iterable[str | bytes] = iter(lambda: read(PIECE_BYTES) or None, None) if read else content
        pieces = iter(source)
        while (taken := await io.offload(lambda: next(pieces, None))) is not None:
            yield as_bytes(taken)


async def pieces_of_file(io: Io, path: Path) -> Chunks:
    with path.open("rb") as file:
        async for piece in pieces_of(io, file):
            yield piece


async def counted(chunks: Chunks, report: Callable[[int], object]) -> Chunks:
    total = 0
    async with aclosing(chunks):
        async for chunk in chunks:
            yield chunk
            total += len(chunk)
            report(total)


async def joined(chunks: Chunks) -> bytes:
    return b"".join([chunk async for chunk in chunks])


async def lines_of(chunks: Chunks) -> AsyncGenerator[bytes, None]:
    """Leaves out the empty lines, which are heartbeats."""
    partial: list[bytes] = []
    async with aclosing(chunks):
        async for chunk in chunks:
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                line, partial = b"".join([*partial, end]), []
                if line:
                    yield line
            partial.append(rest)
