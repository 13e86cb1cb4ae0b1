"""What a request may hold, and the error that refuses one."""

from dataclasses import dataclass

from PIL import Image

from ..models.errors import FileError
from ..models.images import read_header
from ..ranges import check_ranges

_MAX_BANDS_PER_PIXEL = 4  # a TIFF file can have any number of bands, so more than these count as further pixels


class Refusal(Exception):
    """A request that gets an HTTP error with this status."""

    def __init__(self, status: int, reason: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(reason)
        self.status = status
        self.headers = headers or {}


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_bytes: int = 32 << 20  # of one image file
    max_pixels: int = 50_000_000
    max_queue: int = 64  # images that wait for the model

    def __post_init__(self) -> None:
        check_ranges(vars(self))

    def too_many_bytes(self) -> Refusal:
        return Refusal(413, f"an upload may have {self.max_bytes:,} bytes at most")

    def check_image(self, content: bytes) -> None:
        """Refuse a file that is too large or is no image. Only its header is read."""
        if len(content) > self.max_bytes:
            raise self.too_many_bytes()
        too_many_pixels = Refusal(413, f"an image may have {self.max_pixels:,} pixels at most")
        try:
            header = read_header(content)
        except FileError as error:
            if isinstance(error.__cause__, Image.DecompressionBombError):
                raise too_many_pixels from error
            raise Refusal(400, str(error)) from error
        if header.format == "EPS":  # a program, which Pillow would hand to Ghostscript
            raise Refusal(400, "PostScript files are not accepted")
        if header.width * header.height > self.max_pixels:
            raise too_many_pixels
        if header.num_values > _MAX_BANDS_PER_PIXEL * self.max_pixels:
            raise too_many_pixels
