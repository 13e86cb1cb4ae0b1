"""What a request may hold, and the reasons for refusing one."""

from typing import NamedTuple

from PIL import Image

from ..models.errors import FileError
from ..models.images import read_header


class Refusal(Exception):
    def __init__(self, status: int, reason: str, **headers: str) -> None:
        super().__init__(reason)
        self.status, self.headers = status, {name.replace("_", "-"): value for name, value in headers.items()}


class Limits(NamedTuple):
    max_bytes: int = 32 << 20
    max_pixels: int = 50_000_000
    max_queue: int = 64

    def too_long(self) -> Refusal:
        return Refusal(413, f"an upload may have {self.max_bytes:,} bytes at most")

    def check(self, content: bytes) -> None:
        """By the file's header alone."""
        if len(content) > self.max_bytes:
            raise self.too_long()
        too_large = Refusal(413, f"an image may have {self.max_pixels:,} pixels at most")
        try:
            header = read_header(content)
        except FileError as error:
            if isinstance(error.__cause__, Image.DecompressionBombError):
                raise too_large from error
            raise Refusal(400, str(error)) from error
        if header.format == "EPS":  # a program, which Pillow would hand to Ghostscript
            raise Refusal(400, "PostScript files are not accepted")
        # A TIFF file can have any number of bands, and four count as one pixel.
        if header.width * header.height > self.max_pixels or header.num_values > 4 * self.max_pixels:
            raise too_large
