"""What garbage collection has removed, or would."""

from typing import Self

from steptrain.uploads.chunks import Part


class Tally(Part):
    runs: list[str] = []
    chunks: int = 0
    states: int = 0
    leftovers: int = 0
    freed_bytes: int = 0
    recent_chunks: int = 0
    """Chunks that no run refers to, kept because they were uploaded or asked about within a day."""
    warnings: list[str] = []

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: value + getattr(other, name) for name, value in self})
