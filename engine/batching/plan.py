"""Choosing the blocks that one pass computes, and which of them the prefix cache keeps afterwards."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from turnout.engine.batching.cache import Block, PrefixCache, Slots, last_block
from turnout.engine.batching.indices import PassLayout
from turnout.engine.batching.passes import Pass
from turnout.engine.batching.reads import PendingSegment, PlannedRead
from turnout.heads.segments import Segment, View

# The vision tower's work for a view, in rows of a pass that would take as long.
ViewCost = Callable[[View], int]


def no_view_cost(view: View) -> int:
    return 0


@dataclass
class Plan:
    """Its life is `add` for each segment, `build`, and once the pass has run, `commit` or `abandon`.

    The parent of each block that it computes is either computed too, or one that the cache `resumes`.
    """

    cache: PrefixCache
    view_cost: ViewCost = no_view_cost
    tokens: int = 0  # The rows of the pass.
    work: int = 0  # Its rows, and the cost of its views.
    views: dict[bytes, View] = field(default_factory=dict)  # Those that its rows stand for, by their keys.
    reads: list[PlannedRead] = field(default_factory=list)
    # All of these are by the blocks' keys.
    _computed: dict[bytes, Block] = field(default_factory=dict)
    _wants_page: dict[bytes, Block] = field(default_factory=dict)  # Parents come first.
    _wants_state: dict[bytes, Block] = field(default_factory=dict)  # The most needed come first.
    _new_pages: dict[bytes, int] = field(default_factory=dict)  # The places that `build` claimed for them.
    _new_states: dict[bytes, int] = field(default_factory=dict)
    _tree: list[Block] = field(default_factory=list)  # The computed blocks and their cached ancestors, depth first.

    def missing(self, pending: PendingSegment) -> list[Block]:
        """The blocks that finishing `pending` takes, from the root down. Some may be in this plan already.

        A block with rows to read is always among them, since the cache keeps no hidden states.
        """
        blocks = []
        for block in pending.last_block.lineage():
            has_rows_to_read = block.end > pending.unread_from
            if not has_rows_to_read and (block.key in self._computed or self.cache.resumes(block)):
                break
            blocks.append(block)
        return blocks[::-1]

    def cost(self, blocks: Sequence[Block]) -> int:
        """The work that `blocks` would add to the pass."""
        return sum(self._costs(blocks))

    def affordable(self, blocks: Sequence[Block], budget: int) -> Sequence[Block]:
        """The first of `blocks`, for as long as they fit. There is always one, though a large view may not fit."""
        count = sum(work <= budget for work in accumulate(self._costs(blocks), initial=self.work)) - 1
        return blocks[: max(1, count)]

    def computes(self, block: Block) -> bool:
        return block.key in self._computed

    def add(self, pending: PendingSegment, blocks: Sequence[Block]) -> None:
        """Compute `blocks`: all that is `missing` for the segment, or the first part of that."""
        read = PlannedRead.of(pending, blocks[-1])
        self.reads.append(read)
        self.work += self.cost(blocks)
        self.tokens += sum(len(block.tokens) for block in blocks if block.key not in self._computed)
        self.views |= {part.view.key: part.view for block in blocks for part in block.view_parts}
        if not read.is_final:  # First in line: without this state the next pass would start over.
            self._wants_state[read.reached.key] = read.reached
        for block in blocks:
            self._computed[block.key] = block
            # A finished segment is seldom continued, so only its ancestors are worth keeping.
            if not read.is_final or block.end <= pending.segment.start:
                self._keep(block)

    def build(self) -> Pass:
        """Claim places in the cache, and lay the pass out."""
        self._tree = self._depth_first()
        self._claim_places()
        layout = PassLayout(self._tree, self._computed, self.cache, self._new_pages, self._new_states)
        return layout.to_pass(self.reads)

    def commit(self) -> None:
        """Publish what the pass wrote. Only a pass that came out finite may do so."""
        for slots, claimed in self._claims():
            for key, place in claimed.items():
                slots.put(key, place)
        self.pin()

    def abandon(self) -> None:
        """Give back the places that a failed pass claimed."""
        for slots, claimed in self._claims():
            for place in claimed.values():
                slots.give_back(place)

    def pin(self) -> None:
        """Keep the cached pages and states that the pass starts from, until the cache's next `begin`."""
        for block in reversed(self._tree):
            self.cache.pages.touch(block.key)
            if block.key in self._computed and block.parent and block.parent.key not in self._computed:
                self.cache.states.touch(block.parent.key)

    def _costs(self, blocks: Sequence[Block]) -> Iterator[int]:
        """What each would add. A tower encodes a whole view at once, so its first block bears all of that cost."""
        paid_for = set[bytes]()
        for block in blocks:
            if block.key in self._computed:
                yield 0
                continue
            work = len(block.tokens)
            for part in block.view_parts:
                if part.view.key not in self.views and part.view.key not in paid_for:
                    paid_for.add(part.view.key)
                    work += self.view_cost(part.view)
            yield work

    def _keep(self, block: Block) -> None:
        """Ask for a page. A recurrent state is far larger, so ask for one only where a later job may branch off."""
        self._wants_page[block.key] = block
        if block.ends_segment:
            self._wants_state[block.key] = block
        parent = block.parent
        if parent and parent.key in self.cache.pages and block.key not in self.cache.pages:
            self._wants_state[parent.key] = parent  # The end of an opening that requests share.

    def _claims(self) -> list[tuple[Slots, dict[bytes, int]]]:
        return [(self.cache.pages, self._new_pages), (self.cache.states, self._new_states)]

    def _depth_first(self) -> list[Block]:
        roots: list[Block] = []
        children: dict[bytes, list[Block]] = defaultdict(list)
        seen = set()
        for computed in self._computed.values():
            for block in computed.lineage():
                if block.key in seen:
                    break
                seen.add(block.key)
                siblings = children[block.parent.key] if block.parent else roots
                siblings.append(block)
        order, stack = [], roots[::-1]
        while stack:
            block = stack.pop()
            order.append(block)
            stack += reversed(children[block.key])
        return order

    def _claim_places(self) -> None:
        """Keeping is optional: what finds no place is computed again when it is next needed."""
        pages, states = self.cache.pages, self.cache.states
        self.pin()

        def has_page(block: Block | None) -> bool:
            return block is None or block.key in pages or block.key in self._new_pages

        for key, block in self._wants_page.items():
            if key not in pages and has_page(block.parent) and (place := pages.take()):
                self._new_pages[key] = place
        for key, block in self._wants_state.items():
            if key in states:
                states.touch(key)
            elif key in self._computed and has_page(block) and (place := states.take()):
                self._new_states[key] = place


def whole_pass(segments: Sequence[Segment], recurrent: bool) -> Pass:
    """All of `segments` in one pass that touches no cache, as training needs."""
    plan = Plan(PrefixCache(pages=0, states=0, recurrent=recurrent))
    known: dict[bytes, Block] = {}
    for segment in segments:
        pending = PendingSegment.of(segment, last_block(segment, known))
        plan.add(pending, plan.missing(pending))
    return plan.build()
