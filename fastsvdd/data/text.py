"""The text of a file or a pipe, in pieces that end where a line does."""

import bz2
import codecs
import gzip
import io
import lzma
import select
import sys
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pyarrow as pa

LONGEST_LINE = 1 << 24
_PIECE_BYTES = 1 << 22
_PAUSE_SECONDS, _MOST_SECONDS = 0.002, 0.015  # A pipe's piece ends when it pauses so long, or has taken so long.


def _only_member(path: str) -> Any:
    archive = zipfile.ZipFile(path)
    members = [name for name in archive.namelist() if not name.startswith("__MACOSX") and not name.endswith("/")]
    if len(members) != 1:
        raise ValueError(f"{path} holds {len(members)} files. Unpack the one to read.")
    return archive.open(members[0])


UNPACKERS: dict[str, Callable[[str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
    ".zst": lambda path: pa.input_stream(path, compression="zstd"),
}


def is_pipe(path: str) -> bool:
    return not sys.stdin.buffer.seekable() if path == "-" else Path(path).is_fifo()


def pieces_of(path: str, name: str, encoding: str, live: bool) -> Iterator[str]:
    """Each piece ends in a newline. A live pipe's piece is whatever has come so far."""
    unpack = UNPACKERS.get(Path(path).suffix.lower())
    try:
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        with (
            nullcontext(sys.stdin.buffer) if path == "-" else unpack(path) if unpack else Path(path).open("rb") as file
        ):
            rest = ""
            while data := _arrived(file) if live and not unpack else file.read(_PIECE_BYTES):
                text = rest + decoder.decode(data)
                if text.count("\0", 0, 100) > 10:  # UTF-16 can pass for UTF-8 with many of these.
                    raise UnicodeError
                end = text.rfind("\n") + 1
                if (text.find("\n") if end else len(text)) > LONGEST_LINE:
                    raise ValueError(f"{name} has a line of more than {LONGEST_LINE:,} characters.")
                if end:
                    yield text[:end]
                rest = text[end:]
            if rest := rest + decoder.decode(b"", final=True):
                yield rest.removesuffix("\n") + "\n"
    except UnicodeError as error:
        raise ValueError(
            f"{name} is not text in {encoding.removesuffix('-sig')}. Pass its encoding, "
            "such as --encoding cp1252 or --encoding utf-16."
        ) from error
    except (LookupError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, gzip.BadGzipFile) as error:
        raise ValueError(f"{name} cannot be read: {error}") from error


def _arrived(pipe: Any) -> bytes:
    """Waits for the first bytes, and then takes those that follow at once."""
    data = bytearray(part := pipe.read1(_PIECE_BYTES))
    deadline = time.monotonic() + _MOST_SECONDS
    while part and len(data) < _PIECE_BYTES and time.monotonic() < deadline:
        part = pipe.read1(_PIECE_BYTES) if select.select([pipe], [], [], _PAUSE_SECONDS)[0] else b""
        data += part
    return bytes(data)
