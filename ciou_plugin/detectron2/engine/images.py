"""Giving Detectron2 the pixels of `data.pixels`, through a path handler of its own `read_image`."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from detectron2.utils.file_io import PathHandler, PathManager

from ciou_plugin.data.pixels import plain_bytes
from ciou_plugin.data.records import Image
from ciou_plugin.errors import UserError

PREFIX = "ciou://"
FROM_RGB = ("BGR", "RGB", "L", "YUV-BT.601", "YCbCr", "HSV")
FOUR_BANDS = ("RGBA", "RGBX", "CMYK")

Mapper = Callable[[dict[str, Any]], Any]


class PlainImages(PathHandler):
    def _get_supported_prefixes(self) -> list[str]:
        return [PREFIX]

    def _open(self, path: str, mode: str = "rb", buffering: int = -1, **keywords: Any) -> io.BytesIO:
        return io.BytesIO(plain_bytes(path.removeprefix(PREFIX)))


PathManager.register_handler(PlainImages(), allow_override=True)


@dataclass(frozen=True)
class _ConvertingMapper:
    mapper: Mapper
    paths: frozenset[str]

    def __call__(self, record: dict[str, Any]) -> Any:
        path = record["file_name"]
        return self.mapper(record | {"file_name": PREFIX + path} if path in self.paths else record)


def mapper_for(mapper: Mapper, images: Sequence[Image]) -> Mapper:
    """A mapper that reads these images rightly. For ordinary JPEG and PNG files it is `mapper` itself."""
    if not _calls_read_image(mapper):
        return mapper
    mode = getattr(mapper, "image_format", getattr(mapper, "img_format", "RGB"))
    if mode in FROM_RGB:
        paths = frozenset(str(image.path) for image in images if not image.storage.plain)
        return _ConvertingMapper(mapper, paths) if paths else mapper
    for image in images:  # the config asks for the file's own bands
        storage = image.storage
        as_stored = storage.bits <= 8 and (storage.plain or storage.orientation == 1)
        if not as_stored or not (mode in FOUR_BANDS or (mode is None and storage.bands > 1)):
            raise UserError(
                f"{image.path} is {storage}, which Detectron2 cannot read in the format {mode!r}: "
                "set INPUT.FORMAT, or the mapper's image_format, to BGR, RGB or L, and it is read as 8 bits."
            )
    return mapper


def _calls_read_image(mapper: Mapper) -> bool:
    """A mapper of the user's own may open the files itself, and then needs their real paths."""
    if hasattr(mapper, "__code__"):
        return "read_image" in mapper.__code__.co_names
    for cls in type(mapper).__mro__:
        names = {
            name for method in vars(cls).values() if hasattr(method, "__code__") for name in method.__code__.co_names
        }
        if "read_image" in names:
            return True
        if "__call__" in vars(cls) and "__call__" not in names:  # it does not pass the record on to its base
            return False
    return False
