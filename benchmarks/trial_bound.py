"""How often a trial's promise is false, and how often it is made, on simulated episodes.

Each world has ten candidates whose true losses are known. They share their seeds, so a seed that one candidate loses
is lost by every more generous one too, as in a real trial. The teacher's own luck adds pairs that differ either way.
"""

import argparse

import numpy as np

from turnout.training.live.loss_bound import PairedOutcomes, confirmed_in_order, split_seeds

MAX_LOSS = 0.03
# The worst world has every candidate just over the limit, so that any promise at all is false.
WORLDS = {
    "all just over the limit": np.full(10, MAX_LOSS + 1e-4),
    "rising from 0 to 9%": np.linspace(0, 0.09, 10) + 1e-4,
    "all at 0.5%": np.full(10, 0.005),
    "all at 1%": np.full(10, 0.01),
}


def simulate(losses: np.ndarray, luck: float, seeds: int, trials: int) -> tuple[float, float]:
    """The shares of trials that make a false promise, and any promise. `luck` is the chance that a seed is gained."""
    split = split_seeds(list(range(seeds)), MAX_LOSS)
    assert split is not None
    confirming, rng = len(split[1]), np.random.default_rng(0)
    false = made = 0
    for _ in range(trials):
        draws = rng.random(confirming)
        gained = int((draws > 1 - luck).sum())
        outcomes = (PairedOutcomes(confirming, int((draws < luck + loss).sum()), gained) for loss in losses)
        passed = confirmed_in_order(outcomes, MAX_LOSS)
        made += passed > 0
        false += passed > 0 and losses[passed - 1] > MAX_LOSS
    return false / trials, made / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20_000)
    trials = parser.parse_args().trials
    for name, losses in WORLDS.items():
        for luck in (0.0, 0.01, 0.1):
            for seeds in (200, 500):
                false, made = simulate(losses, luck, seeds, trials)
                print(f"{name}, luck {luck:.0%}, {seeds} seeds: a promise in {made:.1%}, a false one in {false:.1%}")


if __name__ == "__main__":
    main()
