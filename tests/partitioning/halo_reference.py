"""Halos on whole arrays in NumPy, and kernels that use every cell of one, corners included."""

import numpy as np

MODES = {"periodic": "wrap", "zero": "constant", "edge": "edge"}
BOUNDARIES = list(MODES)


def pad(array, widths, boundaries):
    for dim, (width, boundary) in enumerate(zip(widths, boundaries, strict=True)):
        along_dim = [width if other == dim else (0, 0) for other in range(np.ndim(array))]
        array = np.pad(array, along_dim, MODES[boundary])
    return array


def fold(array, widths, boundaries):
    """Adds each cell to the one that `pad` would have copied it from."""
    shape = [size - sum(width) for size, width in zip(np.shape(array), widths, strict=True)]
    numbers = np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)  # a zero cell gets 0
    total = np.zeros(numbers.size + 1, np.asarray(array).dtype)
    np.add.at(total, pad(numbers, widths, boundaries), array)
    return total[1:].reshape(shape)


def stencil(block, widths):
    """A weighted sum of each cell's neighbours. No two weights along a dimension are alike."""
    for dim, width in enumerate(map(sum, widths)):
        size = block.shape[dim] - width
        shifted = [block[(slice(None),) * dim + (slice(i, i + size),)] for i in range(width + 1)]
        block = sum(x / (i + 1) for i, x in enumerate(shifted)) if width else block
    return block


def spread(block, widths, xp):
    """The transpose of `stencil`."""
    for dim, width in enumerate(map(sum, widths)):
        around = [
            [(i, width - i) if d == dim else (0, 0) for d in range(block.ndim)]
            for i in range(width + 1)
        ]
        block = sum(xp.pad(block, w) / (i + 1) for i, w in enumerate(around)) if width else block
    return block
