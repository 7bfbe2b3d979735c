"""Image files as cameras, screenshots and editors save them."""

import random
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tests.support.multimodal import file_of, picture
from tokometer.images import BadImage, TooManyPixels, decode_image, open_image, upright_size

PHOTO = picture(64, 40)
WHITE = (255, 255, 255)


def difference(ours, theirs):
    assert (ours.mode, ours.size) == ("RGB", theirs.size)
    return np.abs(np.asarray(ours, float) - np.asarray(theirs, float)).mean()


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "CMYK", {}),
        ("MPO", "RGB", {"save_all": True, "append_images": [picture(8, 8)]}),  # a phone's, with a depth map
        ("PNG", "RGBA", {}),
        ("PNG", "P", {}),
        ("PNG", "RGB", {"save_all": True, "append_images": [picture(64, 40, seed=5)]}),
        ("GIF", "P", {}),
        ("WEBP", "RGB", {}),
        ("WEBP", "RGB", {"save_all": True, "append_images": [picture(64, 40, seed=5)]}),
    ],
)
def test_a_file_gives_its_first_picture(format, mode, options):
    saved = PHOTO.quantize() if mode == "P" else PHOTO.convert(mode)
    assert difference(decode_image(file_of(saved, format, **options)), PHOTO) < 8


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_picture_is_turned_upright(format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = file_of(PHOTO, format, exif=exif)
    upright = ImageOps.exif_transpose(open_image(file))
    assert difference(decode_image(file), upright) == 0
    assert upright_size(file) == upright.size == ((40, 64) if 5 <= orientation <= 8 else (64, 40))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_malformed_tags_do_not_spoil_a_picture(format):
    def tag(number, kind, count, value):
        return struct.pack("<HHI4s", number, kind, count, value)

    on_its_side = tag(ExifTags.Base.Orientation, 3, 1, b"\6")
    resolution_as_text = tag(ExifTags.Base.XResolution, 2, 3, b"72")
    odd = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + on_its_side + resolution_as_text + bytes(4)
    assert decode_image(file_of(PHOTO, format, exif=odd)).size == (40, 64)
    assert decode_image(file_of(PHOTO, format, exif=b"Exif\0\0 not tags at all")).size == (64, 40)


@pytest.mark.parametrize(
    ("format", "image", "options"),
    [
        ("PNG", Image.new("RGBA", (4, 4), (0, 0, 0, 0)), {}),
        ("WEBP", Image.new("RGBA", (4, 4), (0, 0, 0, 0)), {}),
        ("PNG", Image.new("LA", (4, 4), (0, 0)), {}),
        ("PNG", Image.new("P", (4, 4)), {"transparency": 0}),
        ("PNG", Image.new("RGB", (4, 4)), {"transparency": (0, 0, 0)}),
    ],
)
def test_what_is_transparent_is_white(format, image, options):
    assert decode_image(file_of(image, format, **options)).getpixel((1, 1)) == WHITE


def test_grey_of_16_bits_keeps_its_shades():
    image = Image.fromarray(np.array([[0, 0x4000, 0xFFFF]], dtype=np.uint16))
    assert np.asarray(decode_image(file_of(image)))[0, :, 0].tolist() == [0, 0x40, 0xFF]


def test_too_many_pixels_are_refused_from_the_header():
    header = file_of(Image.new("1", (8001, 8000)))[:100]
    with pytest.raises(TooManyPixels):
        open_image(header)


@pytest.mark.parametrize("format", ["BMP", "TIFF", "PDF"])
def test_another_format_is_refused(format):
    with pytest.raises(BadImage, match="not a JPEG, PNG, WebP or GIF"):
        open_image(file_of(PHOTO, format))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_file_that_is_cut_short_is_refused(format):
    file = file_of(PHOTO, format)
    for length in random.Random(0).sample(range(len(file) * 9 // 10), 30):
        with pytest.raises(BadImage):
            upright_size(file[:length])
