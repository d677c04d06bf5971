"""Choosing the blocks that a pass computes, and laying them out as a `Pass`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from turnout.engine.batching.cache import BLOCK_TOKENS, Block, PrefixCache, Slots, last_block
from turnout.engine.batching.passes import Pass
from turnout.heads.segments import Segment


@dataclass(slots=True, eq=False)
class Target:
    """A segment whose reads are wanted. A long one takes several passes."""

    segment: Segment
    block: Block  # The segment's last.
    unread: int  # Reads before this position are done, or were never asked for.

    @classmethod
    def of(cls, segment: Segment, block: Block) -> "Target":
        return cls(segment, block, segment.start + min(start for start, _ in segment.reads))


@dataclass
class Plan:
    """Each computed block's parent is either computed too, or one that the cache `resumes`."""

    cache: PrefixCache
    tokens: int = 0
    reads: list[tuple[Target, Block]] = field(default_factory=list)  # Each with the last block that it gets.
    _computed: dict[bytes, Block] = field(default_factory=dict)
    _keep_page: dict[bytes, Block] = field(default_factory=dict)  # Parents come first.
    _keep_state: dict[bytes, Block] = field(default_factory=dict)
    _new_pages: dict[bytes, int] = field(default_factory=dict)
    _new_states: dict[bytes, int] = field(default_factory=dict)
    _order: list[Block] = field(default_factory=list)

    def missing(self, target: Target) -> list[Block]:
        """The blocks that must be computed to finish `target`, from the root down."""
        chain = []
        for block in target.block.lineage():
            if block.end <= target.unread and (block.key in self._computed or self.cache.resumes(block)):
                break
            chain.append(block)
        return chain[::-1]

    def cost(self, chain: Sequence[Block]) -> int:
        return sum(len(block.tokens) for block in chain if block.key not in self._computed)

    def computes(self, block: Block) -> bool:
        return block.key in self._computed

    def add(self, target: Target, chain: Sequence[Block]) -> None:
        """Compute `chain`: all that is `missing` for the target, or its first part."""
        unfinished = chain[-1] is not target.block
        self.tokens += self.cost(chain)
        self.reads.append((target, chain[-1]))
        if unfinished:  # First in line: without this state the next pass would start over.
            self._keep_state[chain[-1].key] = chain[-1]
        for block in chain:
            self._computed[block.key] = block
            # Nothing follows a finished leaf, so it is not worth keeping.
            if unfinished or block.end <= target.segment.start:
                self._keep_page[block.key] = block
                if block.ends_segment:
                    self._keep_state[block.key] = block
                parent = block.parent
                if parent and parent.key in self.cache.pages and block.key not in self.cache.pages:
                    self._keep_state[parent.key] = parent  # The end of an opening that requests share.

    def build(self) -> Pass:
        """Lay the pass out and claim places in the pools. Follow with `commit` or `abandon`."""
        self._order = self._depth_first()
        self._claim_places()
        first_row, rows = {}, 0
        for block in self._order:
            first_row[block.key] = rows
            rows += len(block.tokens) if block.key in self._computed else 0
        # A block's subtree ends where that of its last child does.
        until: dict[bytes, int] = {}
        for block in reversed(self._order):
            until.setdefault(block.key, first_row[block.key] + len(block.tokens))
            if block.parent:
                until.setdefault(block.parent.key, until[block.key])

        computed = [block for block in self._order if block.key in self._computed]
        own = _Tokens(computed)
        two_way_starts = {block.two_way: first_row[block.key] for block in reversed(computed) if block.two_way}
        unreached = rows  # Later than any row, so that a causal row's own number is the lesser.
        context = _Tokens([block for block in self._order if block.key not in self._computed])
        written = _Tokens([block for block in computed if block.key in self._new_pages])
        return Pass(
            tokens=torch.frombuffer(bytearray().join(block.tokens for block in computed), dtype=torch.int64),
            positions=own.each(lambda block: block.start, counting=True),
            row_seen_from=own.each(lambda block: two_way_starts.get(block.two_way, unreached)).minimum(
                torch.arange(rows)
            ),
            row_seen_until=own.each(lambda block: until[block.key]),
            context_slots=context.each(lambda block: self.cache.pages[block.key] * BLOCK_TOKENS, counting=True),
            context_positions=context.each(lambda block: block.start, counting=True),
            context_seen_from=context.each(lambda block: first_row[block.key]),
            context_seen_until=context.each(lambda block: until[block.key]),
            write_rows=written.each(lambda block: first_row[block.key], counting=True),
            write_slots=written.each(lambda block: self._new_pages[block.key] * BLOCK_TOKENS, counting=True),
            **self._runs(computed, first_row),
            **self._read_indices(first_row),
            outputs=sum(len(target.segment.reads) for target, _ in self.reads),
        )

    def commit(self) -> None:
        """Publish what the pass wrote. Only a pass that came out finite may do so."""
        for slots, new in self._claims():
            for key, place in new.items():
                slots.put(key, place)
        self.hold()

    def hold(self) -> None:
        """Keep what the pass stands on from being evicted, until the cache's next `begin`."""
        for block in reversed(self._order):
            self.cache.pages.touch(block.key)
            if block.key in self._computed and block.parent and block.parent.key not in self._computed:
                self.cache.states.touch(block.parent.key)

    def abandon(self) -> None:
        for slots, new in self._claims():
            for place in new.values():
                slots.give_back(place)

    def _claims(self) -> list[tuple[Slots, dict[bytes, int]]]:
        return [(self.cache.pages, self._new_pages), (self.cache.states, self._new_states)]

    def _depth_first(self) -> list[Block]:
        """The computed blocks and their cached ancestors."""
        children: dict[bytes | None, list[Block]] = defaultdict(list)
        seen = set()
        for leaf in self._computed.values():
            for block in leaf.lineage():
                if block.key in seen:
                    break
                seen.add(block.key)
                children[block.parent.key if block.parent else None].append(block)
        order, stack = [], children[None][::-1]
        while stack:
            order.append(stack.pop())
            stack += children[order[-1].key][::-1]
        return order

    def _claim_places(self) -> None:
        """Keeping is optional: what finds no place is computed again when it is next needed."""
        pages, states = self.cache.pages, self.cache.states
        self.hold()

        def has_page(block: Block | None) -> bool:
            return block is None or block.key in pages or block.key in self._new_pages

        for key, block in self._keep_page.items():
            if key not in pages and has_page(block.parent) and (place := pages.take()):
                self._new_pages[key] = place
        for key, block in self._keep_state.items():
            if key in states:
                states.touch(key)
            elif key in self._computed and has_page(block) and (place := states.take()):
                self._new_states[key] = place

    def _runs(self, computed: Sequence[Block], first_row: dict[bytes, int]) -> dict[str, torch.Tensor]:
        forks: dict[bytes, int] = defaultdict(int)
        for block in self._order:
            if block.parent:
                forks[block.parent.key] += 1
        runs: list[list[int]] = []
        run_of: dict[bytes, int] = {}
        for block in computed if self.cache.recurrent else ():
            parent = block.parent.key if block.parent else None
            if parent is None:
                runs.append([first_row[block.key], 0, -1, 0, 0])
            elif parent not in run_of:
                runs.append([first_row[block.key], 0, -1, self.cache.states[parent], 0])
            elif forks[parent] > 1 or parent in self._new_states:
                runs.append([first_row[block.key], 0, run_of[parent], 0, 0])
            run_of[block.key] = len(runs) - 1
            runs[-1][1] += len(block.tokens)
            runs[-1][4] = self._new_states.get(block.key, 0)
        names = ("run_starts", "run_lengths", "run_parents", "run_state_in", "run_state_out")
        return {name: _tensor([run[column] for run in runs]) for column, name in enumerate(names)}

    def _read_indices(self, first_row: dict[bytes, int]) -> dict[str, torch.Tensor]:
        rows: list[int] = []
        outputs: list[int] = []
        output = 0
        for target, reached in self.reads:
            for start, stop in target.segment.reads:
                start, stop = max(target.segment.start + start, target.unread), target.segment.start + stop
                for block in reached.lineage():
                    if block.end <= start:
                        break
                    shift = first_row[block.key] - block.start
                    rows += range(max(start, block.start) + shift, min(stop, block.end) + shift)
                outputs += [output] * (len(rows) - len(outputs))
                output += 1
        return {"read_rows": _tensor(rows), "read_outputs": _tensor(outputs)}


def whole_pass(segments: Sequence[Segment], recurrent: bool) -> Pass:
    """All of `segments` in one pass that touches no cache, as training needs."""
    plan, known = Plan(PrefixCache(0, 0, recurrent)), dict[bytes, Block]()
    for segment in segments:
        target = Target.of(segment, last_block(segment, known))
        plan.add(target, plan.missing(target))
    return plan.build()


def _tensor(values: Sequence[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(values, dtype=np.int64))


class _Tokens:
    """Spreads one number for each block over that block's tokens."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        lengths = np.array([len(block.tokens) for block in blocks], dtype=np.int64)
        self._owners = np.arange(len(blocks)).repeat(lengths)
        self._offsets = np.arange(len(self._owners)) - (lengths.cumsum() - lengths)[self._owners]

    def each(self, value: Callable[[Block], int], counting: bool = False) -> torch.Tensor:
        """With `counting`, a block's tokens get its value, the value + 1, and so on."""
        values = np.array([value(block) for block in self._blocks], dtype=np.int64)[self._owners]
        return torch.from_numpy(values + self._offsets if counting else values)
