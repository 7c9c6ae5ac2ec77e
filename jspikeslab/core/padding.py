"""Padded sizes, which let similar problems share one compiled program."""


def round_up(size: int, per_octave: int, minimum_step: int) -> int:
    """Round `size` up to one of `per_octave` sizes in each octave, at least `minimum_step` apart.

    Examples:
        >>> [round_up(size, 2, 8) for size in (3, 17, 33, 100)]
        [8, 24, 48, 128]
    """
    step = max(minimum_step, 2 ** (max(size - 1, 1).bit_length() - 1) // per_octave)
    return -(-size // step) * step
