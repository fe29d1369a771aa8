"""Figures and sound as data addresses, which a page embeds."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from headwater.core.arrays import Array
from headwater.core.errors import InputError


def _uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _png(pixels: Array) -> str:
    picture = Image.fromarray(pixels).convert("RGB")
    content = io.BytesIO()
    picture.quantize(256, Image.Quantize.FASTOCTREE).save(content, "PNG", compress_level=4)
    return _uri("image/png", content.getvalue())


def images(draw: Callable[[Figure], Iterable[Sequence[Artist]]]) -> list[str]:
    """The figure after each of `draw`'s steps, as the address of a small PNG.

    Each step gives the artists that differ between steps. All the others are rendered once.
    """
    canvas = FigureCanvasAgg(Figure(dpi=120))
    addresses = []
    background = None
    with warnings.catch_warnings(), ThreadPoolExecutor(1) as compressing:
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page's text has the name
        for changing in draw(canvas.figure):
            if background is None:
                for artist in changing:
                    artist.set_visible(False)
                canvas.draw()
                background = canvas.copy_from_bbox(canvas.figure.bbox)
            canvas.restore_region(background)
            for artist in changing:
                artist.set_visible(True)
                canvas.figure.draw_artist(artist)
            addresses.append(compressing.submit(_png, np.array(canvas.buffer_rgba())))
    return [address.result() for address in addresses]


def image(draw: Callable[[Figure], object]) -> str:
    def whole(figure: Figure) -> Iterator[Sequence[Artist]]:
        draw(figure)
        yield ()

    return images(whole)[0]


def image_if_small(draw: Callable[[Figure], object]) -> str | None:
    try:
        return image(draw)
    except InputError:  # too large to draw; the page says so
        return None


def sound(samples: Array, rate: float) -> str:
    """One channel at full volume, as the address of a FLAC."""
    import soundfile

    content = io.BytesIO()
    peak = float(np.abs(samples).max()) or 1.0
    soundfile.write(content, 0.95 * samples / peak, round(rate), "PCM_16", format="FLAC")
    return _uri("audio/flac", content.getvalue())
