"""Converts one output in a process of its own, as `worker.py JOB`. The file JOB is then replaced by the outcome."""

import os
import pickle
import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3]))  # encircle may be on the parent's path without being installed.

import hashlib
from contextlib import ExitStack

import encircle
from encircle.driver.boundary import only_refusals
from encircle.driver.building.jobs import Failure, Job
from encircle.driver.building.records import PACKAGE, Record, digest_of
from encircle.errors import ConversionError, OutputError
from encircle.files import Use, watched_by, writing
from encircle.report.refusal_facts import of_refusal

_STOPPING_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")


class _Files:
    """Lists the files of a conversion as its ledger enters them, and keeps them apart from those of other outputs."""

    def __init__(self, job: Job, scratch: Path) -> None:
        self._job, self._scratch = job, scratch
        self._unlisted = tuple(os.path.join(Use.of(folder, "").real, "") for folder in (PACKAGE, scratch))
        self.read: dict[str, str] = {}
        self.written: dict[str, Path] = {}

    def on_read(self, use: Use) -> None:
        """Take the digest now, since the user may change the file while the conversion runs."""
        for output in self._job.written_by_others:
            output.refuse_to_replace(use)
        if not use.real.startswith(self._unlisted):
            self.read.setdefault(str(use.path), digest_of(use.path))

    def on_claim(self, use: Use) -> None:
        for other in (*self._job.read_by_others, *self._job.written_by_others):
            use.refuse_to_replace(other)
        if use.real.startswith(self._unlisted) or use.real in self.written:
            return
        try:  # Side files are known only now, so the first process to make this mark gets the name.
            (self._scratch / hashlib.sha256(os.fsencode(use.real)).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            raise OutputError(f"cannot write {use.role} {use.path}: another output writes that file too") from None
        self.written[use.real] = use.path


def _convert(job: Job, scratch: Path) -> Record | Failure:
    files = _Files(job, scratch)
    try:
        with only_refusals(), watched_by(files), ExitStack() as sharing:
            os.chdir(job.folder)
            for path in job.named_outputs:
                with writing(path):
                    path.parent.mkdir(parents=True, exist_ok=True)
            if job.shares_measurements:
                from encircle.quantization.measuring.sharing import sharing_in

                sharing.enter_context(sharing_in(scratch / "measurements"))
            report = encircle.convert(**job.settings)
    except ConversionError as error:
        figures = getattr(error, "report", None)
        return Failure(figures.to_dict() if figures else of_refusal("convert", error))
    results = (path for path in files.written.values() if path.suffix != ".log")
    written = {str(path): digest_of(path, with_contents=True) for path in results}
    return Record(job.request, files.read, written, report.to_dict(), report.inconclusive)


def _unwind_on_signals() -> None:
    """Let the first signal remove the drafts. After Ctrl-C the parent sends a second, which must not cut that short."""
    numbers = [getattr(signal, name) for name in _STOPPING_SIGNALS if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]

    def unwind(*_: object) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, unwind)


def main(job_file: Path) -> None:
    _unwind_on_signals()
    job_file.write_bytes(pickle.dumps(_convert(pickle.loads(job_file.read_bytes()), job_file.parent)))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
