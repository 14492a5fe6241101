"""The text of a file or a pipe, in pieces that end where a line does."""

import bz2
import codecs
import gzip
import io
import lzma
import mimetypes
import os
import queue
import re
import sys
import threading
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from fastsvdd.data.delimited import LONGEST_LINE

_PIECE_BYTES = 1 << 22
_PAUSE_SECONDS, _MOST_SECONDS = 0.002, 0.015  # A pipe's piece ends when it pauses so long, or has taken so long.
_LONG_PAUSE_SECONDS = 0.5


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
    """Each piece ends in a newline. A live pipe's is whatever has come so far, and is empty after a long pause."""
    unpack = UNPACKERS.get(Path(path).suffix.lower())
    errors = "replace" if live else "strict"  # A bad byte spoils only its line of a live pipe.
    try:
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), translate=True)
        with (
            nullcontext(sys.stdin.buffer) if path == "-" else unpack(path) if unpack else Path(path).open("rb") as file
        ):
            rest = ""
            for data in _arrivals(file) if live and not unpack else iter(lambda: file.read(_PIECE_BYTES), b""):
                text = rest + decoder.decode(data)
                if live:  # A crash can leave these in a log.
                    text = text.replace("\0", "")
                if text.count("\0", 0, 100) > 10:  # UTF-16 can pass for UTF-8 with many of these.
                    raise UnicodeError
                end = text.rfind("\n") + 1
                if (text.find("\n") if end else len(text)) > LONGEST_LINE:
                    raise ValueError(f"{name} has a line of more than {LONGEST_LINE:,} characters.")
                if end or not data:
                    yield text[:end]
                rest = text[end:]
            if rest := rest + decoder.decode(b"", final=True):
                yield rest.removesuffix("\n") + "\n"
    except UnicodeError as error:
        raise ValueError(f"{name} {_why_not_text(path, encoding)}") from error
    except (LookupError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, gzip.BadGzipFile) as error:
        raise ValueError(f"{name} cannot be read: {error}") from error


def _why_not_text(path: str, encoding: str) -> str:
    kind, suffix = mimetypes.guess_type(path)[0] or "text", Path(path).suffix
    if not re.search("text|json|excel", kind):  # Windows calls a CSV file Excel's.
        return f"is a {suffix[1:].upper()} file ({kind}), and not a table or an image."
    others = " or ".join(f"--encoding {each}" for each in ("cp1252", "utf-16", "cp932", "gb18030") if each != encoding)
    return f"is not text in {encoding.removesuffix('-sig')}. Save it as UTF-8, or pass its encoding, such as {others}."


def _arrivals(pipe: Any) -> Iterator[bytes]:
    """Waits for the first bytes, and then takes those that follow at once.

    A thread reads, since Windows cannot poll a pipe. It goes round Python's buffer, whose lock would stop the exit.
    """
    arrived: queue.Queue[bytes] = queue.Queue(maxsize=64)

    def read() -> None:
        try:
            while part := os.read(pipe.fileno(), 1 << 16):
                arrived.put(part)
        finally:
            arrived.put(b"")

    threading.Thread(target=read, daemon=True).start()
    parts = [b"start"]
    while parts[-1]:
        try:
            parts = [arrived.get(timeout=_LONG_PAUSE_SECONDS)]
        except queue.Empty:
            yield b""
            continue
        deadline = time.monotonic() + _MOST_SECONDS
        with suppress(queue.Empty):
            while parts[-1] and len(parts) < arrived.maxsize and time.monotonic() < deadline:
                parts.append(arrived.get(timeout=_PAUSE_SECONDS))
        yield b"".join(parts)
