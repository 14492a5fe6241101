"""Writes the pictures of ``score --maps``."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastsvdd.cli.arguments import say
from fastsvdd.core.model import Model
from fastsvdd.runtime.files import replacing

_SIGNATURE = "Software", "fastsvdd"  # In each picture's metadata, so that a later run may replace it.


class Maps:
    """The folder of ``--maps``. A picture has its photograph's path below DATA, as a PNG."""

    def __init__(self, model: Model, options: Namespace) -> None:
        self.folder, self.written = Path(options.maps), set[Path]()
        if not model.schema.accepts.any_size:
            raise ValueError(f"--maps needs a model from --method defects, and this is a {model.schema.owner}.")
        for data in options.data:
            if self.folder.resolve().is_relative_to(Path(data).resolve()):
                raise ValueError(f"The pictures in {self.folder} would be taken for photographs of {data}.")
        self.folder.mkdir(parents=True, exist_ok=True)

    def write(self, name: str, picture: Any) -> None:
        """``name`` is the photograph's path below DATA."""
        from PIL import PngImagePlugin

        path, copies = self.folder / Path(name).with_suffix(".png"), 1
        while path in self.written or (path.exists() and not _is_ours(path)):  # No photograph is ever replaced.
            copies += 1
            path = path.with_name(f"{Path(name).stem}-{copies}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text(*_SIGNATURE)
        with replacing(path) as file:
            picture.save(file, "PNG", pnginfo=metadata, compress_level=1)
        self.written.add(path)

    def say(self) -> None:
        say(f"Wrote {len(self.written):,} picture{'s' * (len(self.written) != 1)} to {self.folder}.")


def _is_ours(path: Path) -> bool:
    from PIL import Image

    with suppress(OSError), Image.open(path) as image:
        return _SIGNATURE in image.info.items()
    return False
