"""A decoder that reads in each run the token that it drew in the run before."""

from collections.abc import Iterator

import numpy as np

from encircle.ir.dtypes import Array
from encircle.runtimes.runner import Runner, Runs


class Writer(Runner):
    """`runner` yields the logits of one token for each run. This yields the token that was read, then those logits."""

    def __init__(self, runner: Runner, place: int, count: int) -> None:
        """`place` is that of the input for tokens, and `count` the number of runs. The first run's token is given."""
        self.runner, self.place, self.count = runner, place, count
        self.title, self.package = runner.title, runner.package

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        rng, text = np.random.default_rng(0), list[int]()

        def with_tokens() -> Runs:
            for inputs in map(list, runs):
                text.extend(() if text else inputs[self.place].flat)
                inputs[self.place] = np.full_like(inputs[self.place], text[-1])
                yield inputs

        for _, logits in zip(range(self.count), self.runner.run(model, with_tokens()), strict=False):
            yield from (np.array(text[-1]), logits)
            text.append(int(np.argmax(logits.ravel() + rng.gumbel(size=logits.size))))  # a draw from the softmax
