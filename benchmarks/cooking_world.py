"""Whole games of CookingWorld, from the teacher's rollouts to a trial, with default options throughout."""

import argparse
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from turnout.engine import Decider
from turnout.heads.cases import Case
from turnout.training.cases.truth import is_post_error, read_labelled
from turnout.training.fitting.recipe import Recipe
from turnout.training.fitting.splits import by_group
from turnout.training.live.arms import Arms
from turnout.training.live.gates import Reader, no_gate
from turnout.training.live.options import PlayOptions
from turnout.training.live.playing import Playground
from turnout.training.live.report import as_lines
from turnout.training.live.rollout import rollout
from turnout.training.live.trial import trial
from turnout.training.train import train

THREE_ROOMS, SIX_ROOMS = (
    f"{Path(__file__).with_name('cooking_task.py')}:{name}" for name in ("ThreeRooms", "SixRooms")
)
TEST_SEEDS = 20_000
SLIPS = 0.2


def headline(folder: Path, first_seed: int, slips: float) -> None:
    """Trains on 300 games, chooses thresholds on three rooms, and measures them on new games and on six rooms."""
    decider, gated = folder / "decider", folder / "gated"
    cases = played(folder / "cases.jsonl", range(300), slips=slips)
    started = time.perf_counter()
    train(cases, decider, Recipe(), overwrite=True)
    print(f"Trained on {len(cases):,} cases in {time.perf_counter() - started:.0f} s.")
    seeds = range(first_seed, first_seed + 1000)
    print(*as_lines(trial(THREE_ROOMS, decider, seeds[:200], output=gated, overwrite=True)), sep="\n", flush=True)
    for task, some in ((THREE_ROOMS, seeds[200:500]), (SIX_ROOMS, seeds[:100])):
        print(*as_lines(trial(task, gated, some, as_is=True)), sep="\n", flush=True)


def recipes(folder: Path, first_seed: int, slips: float) -> None:
    """Three ways to get as many cases as 100 expert games give. Each repeat plays other training games."""
    after_errors = played(folder / "test.jsonl", range(first_seed + 500, first_seed + 600), slips=SLIPS)
    after_errors = [case for case in after_errors if is_post_error(case)]
    results: dict[str, list[tuple[float, float]]] = {}
    for repeat in range(3):
        seeds = range(300 * repeat, 300 * repeat + 100)
        expert = played(folder / "expert.jsonl", seeds)
        start = [case for episode in list(by_group(expert).values())[:33] for case in episode]
        train(start, folder / "start", Recipe(), overwrite=True)
        others = {
            "Expert games": expert[len(start) :],
            "Planted slips": played(folder / "slips.jsonl", seeds[33:], slips=slips),
            "The decider's own mistakes": played(folder / "own.jsonl", seeds[33:], model=folder / "start"),
        }
        for name, more in others.items():
            # Games with mistakes are longer, so their steps are sampled down.
            cases = start + random.Random(repeat).sample(more, min(len(more), len(expert) - len(start)))
            evaluation = train(cases, folder / "recipe", Recipe(), after_errors, overwrite=True)
            figures = (
                won_alone(folder / "recipe", range(first_seed, first_seed + 100)),
                evaluation["slices"]["all"]["accuracy"],
            )
            results.setdefault(name, []).append(figures)
            print(
                f"{name}, {len(cases):,} cases: won {figures[0]:.2f}, accuracy after an error {figures[1]:.3f}",
                flush=True,
            )
    print(f"Means, on 100 games and on {len(after_errors)} steps after an error:")
    for name, repeats in results.items():
        won, accuracy = map(statistics.mean, zip(*repeats, strict=True))
        print(f"{name}: won {won:.3f}, accuracy after an error {accuracy:.3f}")


def played(path: Path, seeds: Sequence[int], slips: float = 0.0, model: Path | None = None) -> list[Case]:
    rollout(THREE_ROOMS, seeds, path, slips=slips, model=model, overwrite=True)
    return read_labelled([path])


def won_alone(model: Path, seeds: Sequence[int]) -> float:
    with Playground(THREE_ROOMS, PlayOptions()) as playground, Decider(model, calibrated=False) as decider:
        episodes = Arms(playground, Reader(decider)).play(seeds, no_gate, "The decider alone")
    return statistics.mean(episode.succeeded for episode in episodes.values())


def main() -> None:
    parts = {"headline": headline, "recipes": recipes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--output", type=Path, required=True, help="a folder for the cases and deciders")
    parser.add_argument("--first-seed", type=int, default=TEST_SEEDS, help="10000 for the game's development seeds")
    parser.add_argument("--slips", type=float, default=SLIPS, help="the share of training steps that get a slip")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    parts[args.part](args.output, args.first_seed, args.slips)


if __name__ == "__main__":
    main()
