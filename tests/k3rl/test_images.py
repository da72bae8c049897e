import base64
import io
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3rl import Image, InputError, Message, Task
from support import noise

PIXELS = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)


def saved(picture, kind="PNG", **options):
    (PIL.Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(
        file := io.BytesIO(), kind, **options
    )
    return file.getvalue()


def test_a_picture_is_the_same_image_in_any_spelling(tmp_path):
    (path := tmp_path / "a.dat").write_bytes(saved(PIXELS, "BMP"))
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    spellings = [
        saved(PIXELS),
        path,
        PIL.Image.fromarray(PIXELS),
        saved(PIXELS, "TIFF"),
        saved(PIXELS, "WEBP", lossless=True),
        saved(PIL.Image.fromarray(PIXELS).convert("RGBA")),
        saved(np.rot90(PIXELS), exif=exif),
    ]
    images = list(map(Image.open, spellings))
    for image in images:
        assert np.array_equal(image.pixels(), PIXELS[None]) and (image.width, image.height) == (7, 5)
        assert Image.from_url(image.urls) == image == images[0]
    assert Image.open(saved(PIXELS.reshape(7, 5, 3))) != images[0]


def test_transparency_is_white_and_sixteen_bits_are_scaled():
    assert (Image.open(saved(PIL.Image.new("RGBA", (2, 2)))).pixels() == 255).all()
    assert Image.open(saved(np.array([[0, 32768, 65535]], np.uint16))).pixels()[0, 0, :, 0].tolist() == [0, 128, 255]


def test_a_jpeg_is_kept_as_it_came_and_an_animation_is_a_video():
    assert Image.open(jpeg := saved(PIXELS, "JPEG")).frames == (jpeg,)
    first, *rest = (PIL.Image.new("RGB", (3, 2), colour) for colour in ("red", "lime", "blue"))
    video = Image.open(saved(first, "GIF", save_all=True, append_images=rest))
    assert np.array_equal(video.pixels()[:, 0, 0], 255 * np.eye(3))


def claiming(width, height):
    """A small PNG whose header gives another size."""
    data, header = saved(PIXELS), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (claiming(3585, 10), "3585x10, but may be 3584x3584"),
        (claiming(10_000, 10_000), "10000x10000, but may be 3584x3584"),
        (claiming(2**30, 2**30), "far too large"),
        (saved(PIXELS)[:-40], "damaged"),
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 5 5\n", "not an image"),
        ([saved(PIXELS), saved(PIXELS[1:])], "one size"),
        ([saved(PIXELS)] * 257, "256 frames"),
        ([], "at least one frame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_oversized_or_broken_image_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        Image.open(source)


def test_a_refusal_names_the_file_and_no_url_is_fetched(tmp_path):
    with pytest.raises(InputError, match=r"gone\.png: No such"):
        Image.open(tmp_path / "gone.png")
    with pytest.raises(InputError, match="None is fetched"):
        Image.from_url("https://example.invalid/a.png")
    wrapped = base64.encodebytes(saved(PIXELS)).decode().rstrip("=\n")
    assert Image.from_url(f"data:image/png;base64,{wrapped}") == Image.open(saved(PIXELS))


@given(st.integers(0, 190), st.integers(1, 255), st.sampled_from(["PNG", "JPEG", "GIF", "BMP"]))
def test_a_damaged_file_opens_whole_or_is_refused(place, flip, kind):
    data = bytearray(saved(PIXELS, kind))
    data[place % len(data)] ^= flip
    try:
        image = Image.open(bytes(data))
    except InputError:
        return
    assert Image.from_url(image.urls) == image


@given(st.lists(st.text("aé <", max_size=3) | st.sampled_from([noise(0), noise(1), noise(2, frames=2)]), max_size=5))
def test_a_message_keeps_its_images_in_their_places(parts):
    def spelt(parts):
        return "".join(part if isinstance(part, str) else part.digest for part in parts)

    message = Message.of("tool", *parts, tool="look")
    assert spelt(message.parts) == spelt(parts) and Message.from_json(message.to_json()) == message


def test_a_task_is_known_by_its_images_too():
    tasks = [Task("what?", images=images) for images in [(), (noise(0),), (noise(1),)]]
    assert len({task.id for task in tasks}) == 3 and [Task.from_json(task.to_json()) for task in tasks] == tasks
