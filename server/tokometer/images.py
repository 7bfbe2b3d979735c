"""Opens and decodes image files as cameras and screenshots save them."""

import io
from types import MappingProxyType

from PIL import ExifTags, Image, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
MAX_PIXELS = 64_000_000
BACKGROUND = "white"  # shows through whatever is transparent
LEVELS_PER_BYTE = 256
UPRIGHT = 1
# For each other EXIF orientation, what makes the picture upright.
TURNS = MappingProxyType(
    {
        2: Image.Transpose.FLIP_LEFT_RIGHT,
        3: Image.Transpose.ROTATE_180,
        4: Image.Transpose.FLIP_TOP_BOTTOM,
        5: Image.Transpose.TRANSPOSE,
        6: Image.Transpose.ROTATE_270,
        7: Image.Transpose.TRANSVERSE,
        8: Image.Transpose.ROTATE_90,
    }
)
SIDEWAYS = tuple(TURNS[orientation] for orientation in (5, 6, 7, 8))


class BadImage(ValueError):
    """Its message completes a sentence that begins with the image's name."""


class TooManyPixels(BadImage):
    def __init__(self) -> None:
        super().__init__(f"has more than {MAX_PIXELS // 10**6} megapixels; scale it down")


def open_image(data: bytes) -> Image.Image:
    """Reads only the header. Raises BadImage."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise TooManyPixels from None
    except UnidentifiedImageError:
        raise BadImage("is not a JPEG, PNG, WebP or GIF file; save it as one of those") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise damaged(error) from None
    if image.width * image.height > MAX_PIXELS:
        raise TooManyPixels
    return image


def upright_size(data: bytes) -> tuple[int, int]:
    """Decodes the file to prove that it can be, in less memory than `decode_image`. Raises BadImage."""
    image = loaded(data)
    return image.size[::-1] if turn_of(image) in SIDEWAYS else image.size


def decode_image(data: bytes) -> Image.Image:
    """Upright and in RGB. Of an animation, the first frame. Raises BadImage."""
    image = loaded(data)
    turn = turn_of(image)
    image = in_rgb(image)
    return image if turn is None else image.transpose(turn)


def loaded(data: bytes) -> Image.Image:
    image = open_image(data)
    try:
        image.load()
    except Exception as error:  # Pillow's readers raise many kinds
        raise damaged(error) from None
    return image


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """Pillow's `exif_transpose` writes the tags again, and so fails on a camera's malformed ones."""
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, UPRIGHT))
    except Exception:  # the pixels are sound, whatever is wrong with the tags
        return None


def in_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # `convert` would clip 16-bit grey to white
        return image.point(lambda level: level / LEVELS_PER_BYTE).convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")  # which would copy it
    with_alpha = image if image.mode == "RGBA" else image.convert("RGBA")
    canvas = Image.new("RGB", image.size, BACKGROUND)
    canvas.paste(with_alpha, mask=with_alpha)
    return canvas


def damaged(error: Exception) -> BadImage:
    return BadImage(f"is damaged or cut short: {error}")
