"""One picture, saved in each format, depth and orientation."""

import struct
import zlib

import numpy as np
from PIL import Image

HEIGHT, WIDTH = 32, 48
_Y, _X = np.mgrid[:HEIGHT, :WIDTH]
COLOUR = np.dstack([30 + 4 * _X, 20 + 7 * _Y, 220 - 2 * _X - 3 * _Y]).astype(np.uint8)
GREY = (10 + 3 * _X + 3 * _Y).astype(np.uint8)
# What a camera stores so that the picture is upright after that EXIF orientation has been applied.
AS_STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}
DEPTHS = {
    "16 bits": lambda a: a.astype(np.uint16) * 257,
    "12 bits": lambda a: a.astype(np.uint16) * 16 + 9,
    "floats": lambda a: a.astype(np.float32) / 255,
}
# Each kind is a suffix, a Pillow mode or a depth, and whether it is in colour.
KINDS = [(suffix, mode, mode != "L") for suffix in ("jpg", "png", "tif", "webp", "bmp") for mode in ("RGB", "L")]
KINDS += [("png", "RGBA", True), ("tif", "RGBA", True), ("webp", "RGBA", True), ("png", "LA", False)]
KINDS += [(suffix, "P", False) for suffix in ("png", "tif", "gif", "bmp")] + [
    ("jpg", "CMYK", True),
    ("tif", "CMYK", True),
]
KINDS += [
    (s, depth, c) for s in ("png", "tif") for depth in DEPTHS for c in (False, True) if (s, depth) != ("png", "floats")
]


def kind_name(kind):
    return f"{kind[0]} {kind[1]} {'colour' if kind[2] else 'grey'}"


def each_orientation(folder, kind):
    """Files of this kind, what each must be read as, and the error that its compression may leave."""
    suffix, mode, colour = kind
    upright = COLOUR if colour else GREY
    paths = [folder / f"{number}.{suffix}" for number in ([1] if suffix in ("bmp", "gif") else AS_STORED)]
    for orientation, path in enumerate(paths, 1):
        stored = np.ascontiguousarray(AS_STORED[orientation](upright))
        if mode in DEPTHS:
            (write_png if suffix == "png" else write_tiff)(path, DEPTHS[mode](stored), orientation)
            continue
        picture = Image.fromarray(stored).convert(mode)
        if "A" in mode:
            picture.putalpha(100)
        picture.save(
            path, exif=exif_of(orientation), quality=100, subsampling=0, lossless=True, exact=True
        ) if suffix != "tif" else picture.save(path, exif=exif_of(orientation))
    return paths, (upright if colour else np.dstack([upright] * 3)).astype(int), 4 if suffix == "jpg" else 0


def exif_of(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def write_png(path, values, orientation=1):
    """Pillow writes no 16-bit colour. The EXIF chunk follows the pixels, as ImageMagick places it."""
    height, width, bands = np.atleast_3d(values).shape
    chunks = [
        (b"IHDR", struct.pack(">2I5B", width, height, 8 * values.itemsize, {1: 0, 2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)),
        (
            b"IDAT",
            zlib.compress(b"".join(b"\0" + row.astype(values.dtype.newbyteorder(">")).tobytes() for row in values)),
        ),
        *[(b"eXIf", exif_of(orientation).tobytes()[6:])] * (orientation > 1),
        (b"IEND", b""),
    ]
    framed = (
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body)) for name, body in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


def write_tiff(path, values, orientation=1, *, order="<", deflate=False, tags=()):
    """One strip, of any type of number and any number of bands. `tags` adds whole numbers, or replaces them."""
    height, width, bands = np.atleast_3d(values).shape
    data = values.astype(values.dtype.newbyteorder(order)).tobytes()
    data = zlib.compress(data) if deflate else data
    entries = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if deflate else 1, 262: 2 if bands == 3 else 1}
    entries |= {
        273: 8,
        274: orientation,
        277: bands,
        278: height,
        279: len(data),
        339: "uif".index(values.dtype.kind) + 1,
    }
    entries |= dict(tags)
    table = b"".join(struct.pack(f"{order}2HI2H", tag, 3, 1, value, 0) for tag, value in sorted(entries.items()))
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    path.write_bytes(head + data + struct.pack(f"{order}H", len(entries)) + table + bytes(4))
    return path
