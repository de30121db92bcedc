"""Runs a model that reads in each run what it gave in the run before: a state, or a token."""

from collections.abc import Iterator, Mapping

import numpy as np

from encircle.errors import StageError
from encircle.ir.dtypes import Array
from encircle.runtimes.process import Ending
from encircle.runtimes.runner import RunError, Runner, Runs, Signature

# Any runner, for a model that reads in each run what it gave in the run before.


class FedBack(Runner):
    """`states` has the place of an output for the place of each input that it feeds. Only the first run sets those.

    It yields the other outputs of each run, and after the last run the states, in the order of `states`.
    """

    def __init__(self, runner: Runner, states: Mapping[int, int]) -> None:
        self.runner, self.states = runner, states
        self.title, self.package, self.remark = runner.title, runner.package, runner.remark
        self.cause_lines, self.reads_circle = runner.cause_lines, runner.reads_circle

    def at(self, signature: Signature) -> Runner | None:
        runner = self.runner.at(signature)
        return runner and FedBack(runner, self.states)

    def _failure(self, ending: Ending) -> RunError | StageError:
        return self.runner._failure(ending)

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        held: dict[int, Array] = {}
        given = 0

        def with_states() -> Runs:
            nonlocal given
            for inputs in runs:
                given = 0
                yield [held[self.states[at]] if held and at in self.states else x for at, x in enumerate(inputs)]

        for result in self.runner.run(model, with_states()):
            if given in self.states.values():
                held[given] = result.copy()
            else:
                yield result
            given += 1
        yield from (held[place] for place in self.states.values())


# A decoder that reads in each run the token that it drew in the run before.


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
