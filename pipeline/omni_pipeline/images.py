"""Image files in and out, through Pillow. These calls block: keep them off an event loop."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import PIL.Image
import PIL.ImageOps

from omni_pipeline.chunk import Image
from omni_pipeline.errors import InvalidRequest

MAX_PIXELS = 64_000_000
_KEPT_FORMATS = ("PNG", "JPEG", "WEBP")
_CONVERTED_FORMATS = ("GIF", "BMP")


def read(data: bytes, *, param: str) -> Image:
    """Checks a caller's file without decoding it, unless it is in a format that has to be converted."""
    with _opened(data, param) as picture:
        return encode(_plain(picture), "png") if picture.format in _CONVERTED_FORMATS else Image(data)


def decode(image: Image) -> PIL.Image.Image:
    with _opened(image.data, "image") as picture:
        return _plain(picture)


def encode(picture: PIL.Image.Image, format: str) -> Image:
    file = io.BytesIO()
    # PNG's usual level takes several times as long, for a file that is a tenth smaller.
    options = {"compress_level": 1} if format == "png" else {"quality": 95}
    _plain(picture).save(file, format, **options)
    return Image(file.getvalue())


@contextmanager
def _opened(data: bytes, param: str) -> Iterator[PIL.Image.Image]:
    try:
        with PIL.Image.open(io.BytesIO(data), formats=_KEPT_FORMATS + _CONVERTED_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise PIL.Image.DecompressionBombError
            yield picture
    except PIL.Image.DecompressionBombError:
        raise InvalidRequest(f"{param}: the image has over {MAX_PIXELS:,} pixels", param=param) from None
    except PIL.UnidentifiedImageError:
        raise InvalidRequest(f"{param}: not a PNG, JPEG, WebP, GIF or BMP image", param=param) from None
    except (OSError, ValueError, SyntaxError) as error:
        raise InvalidRequest(f"{param}: the image is damaged ({error})", param=param) from None


def _plain(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Upright, in RGB, and on white where it was transparent."""
    picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # Converting would clip these levels, not scale them.
        picture = picture.point(lambda level: level / 257)
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")
