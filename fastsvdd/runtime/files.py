"""The model file: safetensors, with a JSON description in its metadata. docs/model-files.md specifies it."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fastsvdd.runtime.native import is_tensor

FORMAT = "fastsvdd"
VERSION = 5

State = dict[str, Any]  # JSON values, arrays, and further states under string keys. A tensor is saved as an array.


def write(path: str | os.PathLike[str], state: State) -> None:
    """Writes the file whole or not at all."""
    import safetensors.numpy  # Here and in `read`, so that fitting and scoring work without it.

    tensors: dict[str, np.ndarray] = {}
    description = json.dumps(_take_arrays(state, "", tensors), default=_plain_number)
    checksum = _checksum(description, tensors)
    metadata = {"format": FORMAT, "version": str(VERSION), "model": description, "sha256": checksum}
    with replacing(path) as file:
        file.write(safetensors.numpy.save(tensors, metadata))


def read(path: str | os.PathLike[str]) -> tuple[int, State]:
    """Returns the file's format version and its contents."""
    from safetensors import SafetensorError, safe_open

    with Path(path).open("rb"):  # For the usual errors about a missing file, a folder or permissions.
        pass
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            _require_known_format(path, metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError) as error:
        raise ValueError(f"{path} is not a fastsvdd model, or is truncated or damaged ({error}).") from error
    description = metadata.get("model", "")
    if _checksum(description, tensors) != metadata.get("sha256"):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum.")
    state: State = json.loads(description, object_hook=lambda node: _put_array(node, tensors))
    return int(metadata["version"]), state


def require_array(state: State, name: str, shape: tuple[int | None, ...], dtype: Any = np.float64) -> np.ndarray:
    """Returns a state's array, if it has this dtype and shape. None in the shape stands for any length."""
    array = state[name]
    if not (
        isinstance(array, np.ndarray)
        and array.dtype == dtype
        and array.ndim == len(shape)
        and all(wanted in (None, length) for wanted, length in zip(shape, array.shape, strict=True))
    ):
        raise ValueError(f"its {name!r} is not an array of {np.dtype(dtype)} with shape {shape}")
    return array


def _require_known_format(path: str | os.PathLike[str], metadata: dict[str, str]) -> None:
    version = metadata.get("version", "")
    if metadata.get("format") != FORMAT or not version.isdecimal():
        raise ValueError(f"{path} is a safetensors file, but not a fastsvdd model.")
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, from a newer fastsvdd; this one reads up to {VERSION}. Upgrade it."
        )


def _take_arrays(node: Any, name: str, tensors: dict[str, np.ndarray]) -> Any:
    """Moves a state's arrays into ``tensors``, and leaves their names in their place."""
    if isinstance(node, dict):
        return {key: _take_arrays(value, f"{name}/{key}" if name else key, tensors) for key, value in node.items()}
    if isinstance(node, np.ndarray) or is_tensor(node):
        tensors[name] = np.array(node.numpy(force=True) if is_tensor(node) else node, order="C")
        return {"$array": name}
    return node


def _put_array(node: dict[str, Any], tensors: dict[str, np.ndarray]) -> Any:
    name = node.get("$array", node.get("$tensor"))  # Formats 1 and 2 marked torch's tensors as such.
    return node if name is None else tensors[name]


def _plain_number(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"A model file cannot hold {value!r}. Pickle can, if you trust where the file is kept.")


def _checksum(description: str, tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of ``path`` when the block ends. On any failure, what was there stays."""
    if Path(path).exists() and not Path(path).is_file():  # A pipe or a device must not be replaced.
        with Path(path).open("wb") as file:
            yield file
        return
    target = Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with draft.open("xb") as file:
            if target.is_file():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        raise OSError(error.errno, f"Could not write the file: {error.strerror}", str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
