"""Runs the conversions that an encircle.toml lists, but for those that are up to date."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from encircle.driver.boundary import public
from encircle.driver.building.file_uses import FileUses, refuse_clashes
from encircle.driver.building.jobs import Failure, Job, run_jobs
from encircle.driver.building.records import Record, Records
from encircle.driver.building.results import BuildReport, Outcome
from encircle.driver.building.schema import suggestion
from encircle.driver.building.settings import Settings, read_settings
from encircle.errors import OptionError
from encircle.files import StrPath, Use


@public
def build(
    file: StrPath = "encircle.toml",
    names: Sequence[str] = (),
    *,
    jobs: int | None = None,
    force: bool = False,
    strict: bool = False,
) -> BuildReport:
    """Convert the outputs of these names in a file of settings, or else all of them.

    At most `jobs` are converted at once, and by default one for each core. With `force`, so are those that are up to
    date, and `strict` holds for each. If one fails, the others are still built, and the `ConversionError` has the
    result of each as its `report`.
    """
    if jobs is not None and jobs < 1:
        raise OptionError(f"--jobs takes a number above 0, not {jobs}")
    path = Path(file)
    settings = read_settings(path, {"strict": True} if strict else {})
    chosen = _chosen(path, settings, [names] if isinstance(names, str) else list(names or ()))
    records = Records(path)
    uses = {name: FileUses(name, each, path.parent) for name, each in settings.items()}
    requests = {name: records.request_for(settings[name], (use.path for use in uses[name].read)) for name in chosen}
    outcomes: dict[str, Outcome] = {}
    for name in chosen:
        if not force and (last := records.last(name)) and records.is_current(last, requests[name]):
            outcomes[name] = Outcome(uses[name].output, "up to date", last.report, last.inconclusive)
    due = [name for name in chosen if name not in outcomes]
    if any(_replaces_a_stranger(uses[name], records) for name in due):
        for each in uses.values():
            each.add_unnamed_inputs()
    refuse_clashes(uses, [Use.of(path, "the settings"), Use.of(records.path, "the record of builds")])

    def on_end(name: str, outcome: Record | Failure, seconds: float) -> None:
        output = uses[name].output
        if isinstance(outcome, Failure):
            outcomes[name] = Outcome(output, "failed", outcome.report, seconds=seconds)
        else:
            records.keep(name, outcome)
            outcomes[name] = Outcome(output, "built", outcome.report, outcome.inconclusive, seconds)

    if due:
        work = {name: _job(name, due, path.parent, settings, requests[name], uses) for name in due}
        run_jobs(work, jobs or _cores(), on_end)
    report = BuildReport({name: outcomes[name] for name in chosen})
    if error := report.refusal():
        raise error
    return report


def _chosen(path: Path, settings: Mapping[str, Settings], names: Sequence[str]) -> list[str]:
    for name in names:
        if name not in settings:
            raise OptionError(f"{path} has no output '{name}'{suggestion(name, settings)}")
    return [name for name in settings if name in names or not names]


def _replaces_a_stranger(uses: FileUses, records: Records) -> bool:
    """Return whether an output would replace a file that it did not write, which another output may thus read."""
    last = records.last(uses.name)
    own = {records.folder / name for name in last.written} if last else set()
    return any(os.path.lexists(use.path) and use.path not in own for use in uses.written)


def _job(
    name: str,
    due: Sequence[str],
    folder: Path,
    settings: Mapping[str, Settings],
    request: str,
    uses: Mapping[str, FileUses],
) -> Job:
    own, others = settings[name], [each for each in uses.values() if each.name != name]
    quantized_sources = [settings[each]["source"] for each in due if "quantize" in settings[each]]
    return Job(
        folder.absolute(),
        own,
        request,
        named_outputs=[use.path.absolute() for use in uses[name].written],
        read_by_others=list({use.path: use for each in others for use in each.read}.values()),
        # A file that is replaced frees its inode, which any new file may then get.
        written_by_others=[use._replace(inode=None) for each in others for use in each.written],
        shares_measurements="quantize" in own and quantized_sources.count(own["source"]) > 1,
    )


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
