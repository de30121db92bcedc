"""Any runner, for a model that reads in each run what it gave in the run before."""

from collections.abc import Iterator, Mapping

from encircle.errors import StageError
from encircle.ir.dtypes import Array
from encircle.runtimes.process import Ending
from encircle.runtimes.runner import RunError, Runner, Runs, Signature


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
