"""Pictures as a viewer shows them."""

import logging
import struct
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fedloom.errors import InputError

#: Pillow only names these, or runs another program for them.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
#: White, in the usual kinds of grey picture: floats or a mask, 8 bits, 12 bits and 16 bits.
_WHITES = (1, 255, 4095, 65535)
#: TIFF's tag PhotometricInterpretation, and its value for a negative.
_PHOTOMETRIC = 262
_WHITE_IS_ZERO = 0
#: What makes a picture upright, for each value of EXIF's orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

log = logging.getLogger(__name__)
_warned_of_frames = False


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _NOT_DECODED]


def is_picture(path: Path) -> bool:
    """A known suffix decides, so that a damaged picture is an error later. Any other file is opened to find out."""
    if kind := Image.registered_extensions().get(path.suffix.lower()):
        return kind in _formats() or kind == "MPO"
    try:
        with Image.open(path, formats=_formats()):
            return True
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def read_picture(path: str, size: int) -> Image.Image:
    """The picture in RGB, upright, and scaled and cropped to a square."""
    global _warned_of_frames
    try:
        with Image.open(path, formats=_formats()) as file:
            if file.format != "MPO" and getattr(file, "is_animated", False) and not _warned_of_frames:
                _warned_of_frames = True
                log.warning("%s has several frames. Of it and of others like it, only the first is read.", path)
            file.draft("RGB", (size, size))  # A large JPEG decodes several times faster at a smaller scale.
            image = _upright(file)
            if image.mode.startswith(("I", "F")):
                image = _in_8_bits(np.asarray(image, np.float64))
                # Pillow inverts a negative by itself only up to 8 bits.
                if getattr(file, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
                    image = ImageOps.invert(image)
            elif image.mode.endswith(("A", "a")) or "transparency" in image.info or image.mode == "P":
                image = _on_paper(image.convert("RGBA"))
            return ImageOps.fit(image.convert("RGB"), (size, size), Image.Resampling.BILINEAR)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types.
        raise InputError(f"{path} cannot be read as a picture ({error}). Replace or remove it.") from None


def _upright(file: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` writes all tags back, and fails on any that has an unusual type."""
    file.load()  # This turns a TIFF, and removes its tag.
    try:
        orientation = file.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # A viewer passes over tags that it cannot read.
        return file
    return file.transpose(_TURNS[orientation]) if orientation in _TURNS else file


def _in_8_bits(values: np.ndarray) -> Image.Image:
    """Grey levels of over 8 bits, or floats, as 0 to 255.

    A file does not say how many of its bits are in use. So the range is a usual one if the largest value lies between
    an eighth of it and its top: 3,000 gives 0 to 4,095. Otherwise it goes from the smallest value to the largest.
    """
    known = values[np.isfinite(values)]
    low, high = (known.min(), known.max()) if known.size else (0, 0)
    white = next((white for white in _WHITES if white / 8 <= high <= white), None)
    if low >= 0 and white:
        low = 0
        high = white
    elif low == high:
        low = min(low, 0)
        high = max(high, 1)
    levels = (np.nan_to_num(values, nan=low, posinf=high, neginf=low) - low) * 255 / (high - low)
    return Image.fromarray((levels + 1e-9).astype(np.uint8))


def _on_paper(image: Image.Image) -> Image.Image:
    """A transparent picture on white, or on black if nothing would be left to see on white."""
    white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if white.convert("L").getextrema() != (255, 255) or image.getchannel("A").getextrema() == (0, 0):
        return white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
