"""Opens and decodes image files as cameras and screenshots save them."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "WEBP")
MAX_PIXELS = 64_000_000
BACKGROUND = "white"  # shows through whatever is transparent
LEVELS_PER_BYTE = 256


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
        raise BadImage("is not a JPEG, PNG or WebP file; save it as one of those") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise damaged(error) from None
    if image.width * image.height > MAX_PIXELS:
        raise TooManyPixels
    return image


def decode_image(data: bytes) -> Image.Image:
    """Upright and in RGB. Of an animation, the first frame. Raises BadImage."""
    image = open_image(data)
    try:
        ImageOps.exif_transpose(image, in_place=True)
        return in_rgb(image)
    except Exception as error:  # Pillow's readers raise many kinds
        raise damaged(error) from None


def in_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # `convert` would clip 16-bit grey to white
        return image.point(lambda level: level / LEVELS_PER_BYTE).convert("RGB")
    if not image.has_transparency_data:
        return image.convert("RGB")
    background = Image.new("RGBA", image.size, BACKGROUND)
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def damaged(error: Exception) -> BadImage:
    return BadImage(f"is damaged or cut short: {error}")
