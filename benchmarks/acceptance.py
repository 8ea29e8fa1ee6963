"""How often a search accepts a candidate that is over --max-drop 1%, in a seeded simulation."""

import numpy as np
from harness import check, run

from tests.tuner.simulation import LIMIT, flips, garbled_lines, rare_ruin, saved_winner

SEARCHES, CANDIDATES = 300, 4
SAMPLES = (12, 100, 600, 1000, 2000)


def _winners(losses_of, draw, samples):
    random = np.random.default_rng(samples)
    return np.array(
        [saved_winner(losses_of(random), samples, draw, random) for _ in range(SEARCHES)]
    )


def over_the_limit():
    """Candidates that are all just over the limit are the hardest to refuse."""
    cases = {
        "from 0.5% to 3%": lambda random: random.uniform(0.005, 0.03, CANDIDATES),
        "all 1.01%": lambda _: [0.0101] * CANDIDATES,
    }
    for draw in (flips, garbled_lines, rare_ruin):
        for name, losses_of in cases.items():
            shares = {n: np.mean(_winners(losses_of, draw, n) > LIMIT) for n in SAMPLES}
            figures = ", ".join(f"{share:.1%} of searches on {n}" for n, share in shares.items())
            check(f"{draw.__name__}, true losses {name}", figures, max(shares.values()) <= 0.05)


def within_the_limit():
    """The price of that: how often a classifier that is within the limit is accepted."""
    for loss in (0.001, 0.0025, 0.005):
        shares = {n: np.mean(_winners(lambda _, x=loss: [x], flips, n) > 0) for n in SAMPLES[2:]}
        print(f"       true loss {loss:.2%}:", *(f"{x:.0%} on {n}" for n, x in shares.items()))


if __name__ == "__main__":
    run([over_the_limit, within_the_limit])
