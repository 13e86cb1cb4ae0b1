"""Label Studio's run-length code for brush masks.

It is a stream of bits, packed into bytes, for the RGBA values of all pixels. A header gives the number of values, the
bits of a value, and four widths for a run's length. Each run then says whether it repeats one value or lists them
all, which width its length has, that length less one, and its value or values.
"""

import numpy as np

_LENGTH_WIDTHS = (3, 4, 8, 16)
_MAX_RUN = 1 << _LENGTH_WIDTHS[-1]


def encode_brush(region: np.ndarray) -> list[int]:
    """`region` is (height, width) of booleans."""
    flat = region.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    lengths = 4 * np.diff(starts, append=flat.size)
    fields = [f"{4 * flat.size:032b}", f"{8 - 1:05b}", *(f"{width - 1:04b}" for width in _LENGTH_WIDTHS)]
    for is_painted, total in zip(flat[starts].tolist(), lengths.tolist(), strict=True):
        for done in range(0, total, _MAX_RUN):
            length = min(total - done, _MAX_RUN)
            choice = next(index for index, width in enumerate(_LENGTH_WIDTHS) if length <= 1 << width)
            fields.append(f"1{choice:02b}{length - 1:0{_LENGTH_WIDTHS[choice]}b}{255 * is_painted:08b}")
    bits = np.frombuffer("".join(fields).encode(), np.uint8) == ord("1")
    return np.packbits(bits).tolist()


def decode_brush(code: list[int], height: int, width: int) -> np.ndarray:
    """(height, width) of booleans. Raises ValueError for a code that is cut short, or is for another size."""
    bits = "".join(f"{byte:08b}" for byte in code)
    position = 0

    def read(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)

    num_values = read(32)
    if num_values != 4 * height * width:
        raise ValueError(f"a brush mask has {num_values // 4} pixels, but its image has {height * width}")
    value_width = read(5) + 1
    length_widths = [read(4) + 1 for _ in range(4)]
    values = np.zeros(num_values, np.uint8)
    filled = 0
    while filled < num_values:
        is_repeated = read(1)
        length = read(length_widths[read(2)]) + 1
        values[filled : filled + length] = (
            read(value_width) if is_repeated else [read(value_width) for _ in range(length)]
        )
        filled += length
    return values[3::4].reshape(height, width) > 127  # the alpha channel; a stroke has soft edges
