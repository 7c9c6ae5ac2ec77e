"""Split a host computation into blocks, which bounds the size of its temporary arrays."""

BLOCK_ELEMENTS = 2**20  # elements of one float64 temporary array


def split_into_blocks(
    length: int, elements_per_item: int, block_elements: int | None = None, min_size: int = 1
) -> list[slice]:
    """Split `range(length)` into slices of at least `min_size` items, except for the last.

    A slice's temporaries have about `block_elements` elements, or `BLOCK_ELEMENTS` by default.
    """
    block_size = max(min_size, (block_elements or BLOCK_ELEMENTS) // max(1, elements_per_item))
    return [slice(start, start + block_size) for start in range(0, length, block_size)]
