"""Segments: the sequences of tokens that formats write and engines compute."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from numpy import uint8
    from numpy.typing import NDArray

Span = tuple[int, int]  # A start and a stop: offsets into a segment's tokens, with the stop left out.
ROOT_KEY = bytes(16)  # Stands in for the parent's key where there is no parent.
TWO_WAY_MARK = b"<"  # Keeps a two-way segment's key apart from that of a causal one with the same tokens.


class Region(NamedTuple):
    """A rectangle, in fractions of an image's height and width from its top left corner."""

    top: float = 0.0
    bottom: float = 1.0
    left: float = 0.0
    right: float = 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class View:
    """What a vision tower encodes in one go: a whole image, or one tile of it.

    Its tokens are consecutive. They divide `region` into a grid of equal cells, and run through it row by row. An image
    is stretched to fit its grid, and is never padded or cropped.
    """

    image_key: bytes  # A digest of the image's pixels, and of how they are resized, cut and normalised.
    number: int  # Which of the image's views this is.
    offset: int  # Where its first token is, in the passage or segment that holds it.
    rows: int
    columns: int
    region: Region = field(default_factory=Region)
    # Whether the model gives its tokens a row and a column as their positions. They then use up only as many positions
    # as the grid's longer side has cells.
    has_grid_positions: bool = False
    # Resizes the image, and returns the [height, width, 3] pixels of each of its views. It is slow, and keeps nothing.
    cut_image: Callable[[], Sequence[NDArray[uint8]]] = field(repr=False)

    @property
    def key(self) -> bytes:
        """Views with the same key have the same pixels."""
        return self.image_key + self.number.to_bytes(4)

    @property
    def token_count(self) -> int:
        return self.rows * self.columns

    @property
    def span(self) -> Span:
        return self.offset, self.offset + self.token_count

    @property
    def positions_saved(self) -> int:
        """How many fewer positions it uses up than it has tokens."""
        return self.token_count - max(self.rows, self.columns) if self.has_grid_positions else 0


@dataclass(frozen=True)
class Passage:
    """Tokens, of which some may stand for views of images.

    It is not iterable, on purpose: its tokens without its views would be a prompt with blank images. Use `join`.
    """

    tokens: Sequence[int]
    views: tuple[View, ...] = ()  # In order.

    def __len__(self) -> int:
        return len(self.tokens)


def join(*parts: Sequence[int] | Passage) -> Passage:
    """The parts one after another, with each view's `offset` moved to its new place."""
    tokens: list[int] = []
    views: list[View] = []
    for part in parts:
        if isinstance(part, Passage):
            views += [replace(view, offset=len(tokens) + view.offset) for view in part.views]
            tokens += part.tokens
        else:
            tokens += part
    return Passage(tokens, tuple(views))


class Segment:
    """Tokens that see their ancestors and themselves, at positions that continue from the parent's.

    `reads` says which hidden states are wanted. Each of its spans gives one vector, the mean over that span, so an
    engine returns [len(reads), width]. For a vector at each position of a span, use `every_position`:

        Segment(tokens, parent, [last(tokens), *every_position(2, 10)])  # 1 + 8 vectors

    In a `two_way` segment, attention also sees the segment's later tokens. Recurrent layers never do.

    A segment that is made from a `Passage` has its `views`, whose tokens get a vision tower's vectors in place of their
    own embeddings.

    `start` and `end` count tokens in the whole sequence. `next_position` is the position that the model gives to the
    token after it, which is less than `end` after a view with grid positions. Segments with the same `key` have the
    same hidden states.
    """

    __slots__ = ("end", "key", "next_position", "parent", "reads", "sees_images", "start", "tokens", "two_way", "views")

    def __init__(
        self,
        tokens: Sequence[int] | Passage,
        parent: Segment | None = None,
        reads: Sequence[Span] = (),
        two_way: bool = False,
    ) -> None:
        self.views: tuple[View, ...] = ()
        if isinstance(tokens, Passage):
            self.views = tokens.views
            tokens = tokens.tokens
        if not tokens:
            raise ValueError("A segment needs at least one token.")
        for start, stop in reads:
            if not 0 <= start < stop <= len(tokens):
                raise ValueError(f"The span ({start}, {stop}) is empty, or outside a segment of {len(tokens)} tokens.")
        self.tokens = array("q", tokens)  # As int64, which hashes and becomes a tensor with no further loop.
        self.parent = parent
        self.reads = tuple(reads)
        self.start: int = parent.end if parent else 0
        self.end: int = self.start + len(tokens)
        self.two_way = two_way
        self.sees_images: bool = bool(self.views or (parent and parent.sees_images))  # Its own, or an ancestor's.
        parent_key = parent.key if parent else ROOT_KEY
        self.next_position: int = (parent.next_position if parent else 0) + len(tokens)
        context = parent_key + TWO_WAY_MARK if two_way else parent_key
        if self.views:
            self.next_position -= sum(view.positions_saved for view in self.views)
            # Images of one size have the same tokens, so only their views' keys tell them apart.
            context += b"".join(view.key + view.offset.to_bytes(4) for view in self.views)
        self.key: bytes = chain_key(context, self.tokens)

    @property
    def passage(self) -> Passage:
        """Its own tokens and views, for a segment that repeats them under another parent."""
        return Passage(self.tokens, self.views)

    def path(self) -> array[int]:
        """Its ancestors' tokens, then its own."""
        return self.parent.path() + self.tokens if self.parent else self.tokens

    def whole_passage(self) -> Passage:
        """`path`, with the views that are on it."""
        return join(self.parent.whole_passage(), self.passage) if self.parent else self.passage


def chain_key(parent_key: bytes, tokens: array[int]) -> bytes:
    """Names `tokens` together with all that precedes them. A collision would swap two answers."""
    return blake2b(parent_key + tokens.tobytes(), digest_size=len(ROOT_KEY)).digest()


def last(tokens: Sized, count: int = 1) -> Span:
    """The span of the last `count` tokens, or of all of them if there are fewer."""
    return max(0, len(tokens) - count), len(tokens)


def every_position(start: int, stop: int) -> list[Span]:
    """The reads that give the hidden state at each position of a span, in order, in place of their mean."""
    if stop <= start:
        raise ValueError(f"The span ({start}, {stop}) is empty.")
    return [(offset, offset + 1) for offset in range(start, stop)]
