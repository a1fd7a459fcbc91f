"""From an image file to upright 8-bit RGB pixels. Depth, channels and orientation are decided here, and only here."""

import io
import struct
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import PIL.Image
from PIL import ImageOps
from PIL import TiffImagePlugin as tiff

from ciou_plugin.data.depth import extremes, find_range, to_8_bits
from ciou_plugin.data.formats.folders import number
from ciou_plugin.data.records import Image, PixelRange, Storage, Unreadable
from ciou_plugin.errors import UserError

ORIENTATION, GDAL_NODATA = 0x0112, 42113
TURNS = set(range(2, 9))  # the orientations that are not upright
JPEG_END = b"\xff\xd9"
WITHIN_A_JPEG = bytes([0, 0xC4, *range(0xD0, 0xD8), 0xDA, 0xDD, 0xFF])  # what may follow 0xFF among its pixels
PNG_ORIENTATIONS = (b"eXIf", b"Raw profile type exif", b"tiff:Orientation")  # the chunks that may hold one
OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def read_pixels(path: Path | str, pixel_range: PixelRange | None = None) -> np.ndarray:
    """The picture as a detector sees it: upright, uint8, height x width x 3, RGB.

    In a file of over 8 bits, the ends of `pixel_range` become black and white. By default it is found from this file.

    >>> pixels = read_pixels("frame.tif", detector.pixel_range)
    """
    with _opened(path) as file:
        return np.array(_decode(file.read(), pixel_range)[0])


def read_image(path: Path) -> Image:
    """A loose image file, with its size after EXIF rotation."""
    with _opened(path) as file:
        return Image(path.resolve(), *measure(file))


def plain_bytes(path: Path | str, pixel_range: PixelRange | None = None, compression: int = 0) -> bytes:
    """The contents of a PNG file from which any loader gets the pixels of `read_pixels`."""
    converted = io.BytesIO()
    PIL.Image.fromarray(read_pixels(path, pixel_range)).save(converted, "PNG", compress_level=compression)
    return converted.getvalue()


def measure(file: BinaryIO) -> tuple[int, int, Storage, PixelRange | None]:
    """The width and height of what `read_pixels` gives, how it is stored, and a deep image's extremes.

    Raises Unreadable where reading would fail. An 8-bit JPEG or PNG is only checked to be whole: decoding
    every image would take minutes on COCO.
    """
    with _decoding(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow's, of large images and of odd metadata
        with suppress(PIL.UnidentifiedImageError):
            picture = PIL.Image.open(file)
            storage = _storage(picture)
            if storage.bits <= 8:
                if not _is_whole(picture, file):
                    picture.crop((0, 0, 1, 1)).convert("RGB")  # decodes all of it
                width, height = picture.size[:: -1 if storage.orientation > 4 and storage.format != "TIFF" else 1]
                return width, height, storage, None
        file.seek(0)
        upright, storage, ends = _decode(file.read(), None)
        return *upright.size, storage, ends


@contextmanager
def _opened(path: Path | str) -> Iterator[BinaryIO]:
    try:
        with Path(path).open("rb") as file, _decoding():
            yield file
    except Unreadable as error:
        raise UserError(f"{path} {error.cause}: {error.remedy}.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read as an image ({error.strerror}): name an image file.") from None


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except PIL.Image.DecompressionBombError:
        raise Unreadable("has more than Pillow's limit of 178 million pixels", "cut it into tiles") from None
    except PIL.UnidentifiedImageError:
        raise Unreadable("cannot be read as an image", "replace it with a whole JPEG, PNG or TIFF file") from None
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError, struct.error) as error:  # Pillow's
        raise Unreadable(f"cannot be read as an image ({error})", "replace it with a whole file") from None


def _is_whole(picture: Any, file: BinaryIO) -> bool:
    """False where only decoding can tell."""
    if picture.format in ("JPEG", "MPO"):
        if isinstance(file, io.BytesIO):  # it has been read whole anyway, so damage in the middle can be found too
            body = np.frombuffer(file.getvalue(), np.uint8, offset=file.tell())
            markers = body[1:][body[:-1] == 0xFF].tobytes().translate(None, WITHIN_A_JPEG)
            return markers.startswith(JPEG_END[1:])
        file.seek(-len(JPEG_END), io.SEEK_END)
        return file.read() == JPEG_END
    if picture.format == "PNG" and picture.tile:  # or else it has been decoded
        picture.verify()
    return picture.format == "PNG"


def _storage(picture: Any) -> Storage:
    """Call it before the pixels are loaded."""
    format_, bands = "JPEG" if picture.format == "MPO" else picture.format, len(picture.getbands())
    if format_ == "TIFF":
        return _tiff_storage(picture.tag_v2)._replace(stack=picture.is_animated)
    deep = picture.mode[0] in "IF" or (format_ == "PNG" and ";16" in picture.tile[0][3])
    if format_ == "PNG":
        picture.fp.seek(0)
        data = picture.fp.read()
        if not any(mark in data for mark in PNG_ORIENTATIONS):
            return Storage(format_, 16 if deep else 8, bands, 1, not deep and not picture.is_animated)
        picture.load()  # as the orientation may follow the pixels
    exif, orientation, pillows = PIL.Image.Exif(), 1, 1
    with suppress(SyntaxError, ValueError, struct.error):  # both hosts load an image with broken EXIF as it is stored
        if picture.info.get("exif"):
            exif.load(picture.info["exif"])
            orientation = stated if (stated := exif.get(ORIENTATION)) in TURNS else 1
        pillows = picture.getexif().get(ORIENTATION) or 1  # Pillow, and so Detectron2, would follow XMP too
    common = format_ in ("JPEG", "PNG") or (format_ in ("BMP", "WEBP") and picture.mode in ("RGB", "L"))
    unusual = deep or picture.mode == "CMYK" or (format_ == "WEBP" and picture.is_animated)
    plain = common and not unusual and pillows == orientation
    if plain and orientation > 1:  # OpenCV, and so MMDetection, looks at a JPEG's first APP1 segment only
        plain = format_ == "JPEG" and next(body for name, body in picture.applist if name == "APP1").startswith(b"Exif")
    return Storage(format_, 16 if deep else 8, bands, int(orientation), plain)


def _tiff_storage(tags: Any) -> Storage:
    bits, orientation = int(np.max(tags.get(tiff.BITSPERSAMPLE, 1))), tags.get(ORIENTATION)
    return Storage("TIFF", bits, tags.get(tiff.SAMPLESPERPIXEL, 1), orientation if orientation in TURNS else 1, False)


def _decode(data: bytes, pixel_range: PixelRange | None) -> tuple[PIL.Image.Image, Storage, PixelRange | None]:
    """Pillow is given bytes: from a path it scrambles an uncompressed TIFF that has an orientation."""
    tags, values, ends = PIL.Image.Exif(), None, None
    if data.startswith(tuple(tiff.PREFIXES)):
        tags.load_from_fp(io.BytesIO(data))
    try:
        picture: Any = PIL.Image.open(io.BytesIO(data))
    except PIL.UnidentifiedImageError:
        if tiff.IMAGEWIDTH not in tags:
            raise
        storage, values = _tiff_storage(tags), _decode_with_opencv(data, tags)
    else:
        storage = _storage(picture)
    if storage.bits > 8:
        values = _deep_values(picture, data, tags) if values is None else values
        no_data = number(tags.get(GDAL_NODATA, ""))  # it marks what lies outside a GeoTIFF's map
        ends = extremes(values, no_data)
        values = to_8_bits(values, pixel_range or find_range([ends]) or (0, 1), no_data)
    if values is not None:
        picture = PIL.Image.fromarray(values)
    picture.info.pop("transparency", None)  # alpha is dropped, as in both hosts, and Pillow would warn of that
    picture = picture.convert("RGB")
    if storage.format != "TIFF" and storage.orientation > 1:  # both libraries turn a TIFF as they load it
        picture.info.clear()  # or Pillow would write the file's other tags anew, and fail on broken ones
        picture.getexif()[ORIENTATION] = storage.orientation
        picture = ImageOps.exif_transpose(picture)
    return picture, storage, ends


def _deep_values(picture: Any, data: bytes, tags: PIL.Image.Exif) -> np.ndarray:
    """Height x width, or height x width x 3, at the file's own depth."""
    swapped = data.startswith(b"MM") and picture.mode in ("I", "F") and tags.get(tiff.COMPRESSION, 1) != 1
    if swapped or (len(picture.getbands()) > 1 and tags.get(tiff.PLANAR_CONFIGURATION) == 2):  # Pillow misreads these
        return _decode_with_opencv(data, tags)
    if len(picture.getbands()) == 1:
        values = np.asarray(picture)
        return ~values if tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == 0 and values.dtype.kind == "u" else values
    if picture.mode not in ("RGB", "RGBA", "RGBX"):
        return np.asarray(picture.convert("RGB")).astype(np.uint16) << 8
    # Pillow keeps the high byte of a 16-bit colour. Told the other byte order, it gives the low one.
    other: Any = PIL.Image.open(io.BytesIO(data))
    if other.tile[0][3] == "LA;16B":  # a PNG's grey and alpha are four bytes, as a colour's are
        other.tile = [_with_layout(other.tile[0], "RGBA")]
        return np.asarray(other).view(">u2")[..., 0]
    other.tile = list(map(_with_layout, other.tile))
    return (np.asarray(picture).astype(np.uint16) << 8 | np.asarray(other))[..., :3]


def _with_layout(tile: Any, layout: str | None = None) -> Any:
    """A part of a file, to be decoded as this raw mode, or else in the other byte order."""
    own, *rest = (tile[3],) if isinstance(tile[3], str) else tile[3]
    arguments = (layout or own[:-1] + OTHER_BYTE_ORDER[own[-1]], *rest)
    return tile._replace(args=arguments) if hasattr(tile, "_replace") else (*tile[:3], arguments)


def _decode_with_opencv(data: bytes, tags: PIL.Image.Exif) -> np.ndarray:
    """For the TIFF files that Pillow lacks, such as floats in colour."""
    storage = _tiff_storage(tags)
    planes = storage.bands > 1 and tags.get(tiff.PLANAR_CONFIGURATION) == 2
    cause = f"is {storage}" + " in separate planes" * planes
    unread = Unreadable(cause, "save the bands that you want as one grey band, or as interleaved RGB, of 8 or 16 bits")
    if planes or storage.bands not in ((3, 4) if tags.get(tiff.PHOTOMETRIC_INTERPRETATION) in (2, 32845) else (1,)):
        raise unread
    try:
        import cv2
    except ImportError:
        raise Unreadable(cause, "run `pip install opencv-python-headless`, as only OpenCV reads those") from None
    with suppress(cv2.error):
        if (values := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)) is not None:
            return values[..., 2::-1] if values.ndim == 3 else values
    raise unread
