import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

import headwater as hw
from headwater.io.images import read_stack
from headwater.io.options import ReadOptions

GREY = np.random.default_rng(0).integers(256, size=(12, 5, 7), dtype=np.uint8)


def read(*paths, **options):
    return read_stack(paths, ReadOptions(**options))


@settings(max_examples=15)
@given(arrays(np.uint8, (3, 4, 5, 3)), st.sampled_from(["png", "bmp", "TIF"]))
def test_pictures_come_back_as_saved(tmp_path_factory, images, ending):
    images[0, 0, 0] = 1, 2, 3  # so that they are not all grey
    folder = tmp_path_factory.mktemp("pictures")
    for k, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{k}.{ending}")
    np.testing.assert_array_equal(read(folder).images, images)


def test_grey_is_grey_however_each_picture_is_saved(tmp_path):
    for k, image in enumerate(GREY):
        Image.fromarray(image).convert(["L", "RGB", "RGBA", "P"][k % 4]).save(
            tmp_path / f"a{k}.png"
        )
    (tmp_path / "notes.txt").touch()
    stack = read(tmp_path)
    np.testing.assert_array_equal(stack.images, GREY)
    assert stack.names[9:11] == ["a9.png", "a10.png"]
    assert "notes.txt" in stack.notes[0]


def test_a_tiff_of_many_deep_pages_keeps_its_digits(tmp_path):
    first, *rest = (Image.fromarray(image * np.uint16(257)) for image in GREY)
    first.save(tmp_path / "s.tif", save_all=True, append_images=rest)
    np.testing.assert_array_equal(read(tmp_path / "s.tif").images, GREY * 257.0)


def test_colours_follow_the_model_and_hidden_ones_do_not_count(tmp_path):
    Image.fromarray(GREY[0]).save(tmp_path / "0.png")
    assert read_stack([tmp_path], ReadOptions(), colours=3).images.shape == (1, 5, 7, 3)
    Image.new("RGBA", (7, 5), (200, 9, 9, 0)).save(tmp_path / "1.png")
    assert not read(tmp_path).images[1].any()


def test_deep_colour_is_refused_rather_than_cut(tmp_path):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content))
            + kind
            + content
            + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(bytes(7))) + chunk(b"IEND", b"")
    (tmp_path / "0.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + body)
    with pytest.raises(hw.InputError, match="16 bits"):
        read(tmp_path)


def test_arrays_are_images_only_with_three_dimensions(tmp_path):
    np.savez(tmp_path / "a.npz", images=GREY, labels=np.arange(12))
    np.save(tmp_path / "b.npy", GREY)
    np.save(tmp_path / "table.npy", GREY[:, :1])
    stack = read(tmp_path / "a.npz", tmp_path / "b.npy")
    np.testing.assert_array_equal(stack.images, np.vstack([GREY, GREY]))
    assert "not 'labels'" in stack.notes[0]
    assert read(tmp_path / "table.npy") is None


def test_ambiguous_and_broken_stacks_are_named(tmp_path):
    np.savez(tmp_path / "a.npz", train=GREY, test=GREY)
    with pytest.raises(hw.InputError, match="--variable"):
        read(tmp_path / "a.npz")
    with pytest.raises(hw.InputError, match="--transpose cannot apply"):
        read(tmp_path / "a.npz", variable="test", transpose=True)
    with pytest.raises(hw.InputError, match="no pictures"):
        read(tmp_path)
    Image.fromarray(GREY[0]).save(tmp_path / "0.png")
    Image.fromarray(GREY[0].T).save(tmp_path / "1.png")
    with pytest.raises(hw.InputError, match="1.png is 5 x 7"):
        read(tmp_path)
    (tmp_path / "1.png").write_bytes((tmp_path / "0.png").read_bytes()[:60])
    with pytest.raises(hw.InputError, match="1.png cannot be read"):
        read(tmp_path)


def test_a_bmp_of_16_bits_a_pixel(tmp_path):
    pixels = np.array([0xF800, 0x07E0, 0x001F, 0xFFFF], "<u2").tobytes()
    info = struct.pack("<IiiHHIIiiII3I", 40, 2, -2, 1, 16, 3, 8, 0, 0, 0, 0, 0xF800, 0x07E0, 0x1F)
    (path := tmp_path / "x.bmp").write_bytes(b"BM" + struct.pack("<3I", 74, 0, 66) + info + pixels)
    expected = [[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]]
    assert read_stack([path], ReadOptions()).images.tolist() == [expected]


def test_a_jpeg_with_a_preview_is_one_picture(tmp_path):
    main, preview = Image.new("RGB", (8, 8), "white"), Image.new("RGB", (8, 8))
    main.save(path := tmp_path / "x.jpg", "MPO", save_all=True, append_images=[preview])
    stack = read_stack([path], ReadOptions())
    assert (stack.names, stack.images.min()) == (["x.jpg"], 255)
