"""A rectangle in an image, as a box question's answer and label give it."""

from typing import NamedTuple, Self

MIN_OVERLAP = 0.5  # A box counts as right if its intersection over union with the true one is at least this.


class Edges(NamedTuple):
    """Fractions of the image's height or width, from its top left corner."""

    top: float
    bottom: float
    left: float
    right: float

    @classmethod
    def read(cls, value: object) -> Self | None:
        """From a JSON object with just these four keys. None if it is anything else, or no rectangle in the image."""
        if not isinstance(value, dict) or value.keys() != set(cls._fields):
            return None
        if any(isinstance(edge, bool) or not isinstance(edge, int | float) for edge in value.values()):
            return None
        if not (0 <= value["top"] < value["bottom"] <= 1 and 0 <= value["left"] < value["right"] <= 1):
            return None
        return cls(**{side: float(edge) for side, edge in value.items()})

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(*map(float, text.split()))

    def as_text(self) -> str:
        """It reads back exactly."""
        return " ".join(map(repr, self))

    def as_json(self) -> dict[str, float]:
        return self._asdict()

    @property
    def area(self) -> float:
        return (self.bottom - self.top) * (self.right - self.left)

    def overlap(self, other: "Edges") -> float:
        """The intersection over union (IoU): 1 for the same rectangle, and 0 for two that do not touch."""
        height = min(self.bottom, other.bottom) - max(self.top, other.top)
        width = min(self.right, other.right) - max(self.left, other.left)
        if height <= 0 or width <= 0:
            return 0.0
        return height * width / (self.area + other.area - height * width)
