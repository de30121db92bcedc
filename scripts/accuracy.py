#!/usr/bin/env python3
"""Prints the table of docs/performance.md: what each mode of --quantize keeps of each model's task.

    scripts/accuracy.py models/resnet=top-class models/yolo=detections --modes int8 mixed

A folder holds model.onnx, calibration.npz and held_out.npz. Each array of those has an input's name, and one sample in
each row. A figure says how far the first output on LiteRT agrees with that of the source on onnxruntime, from 0 to 1,
over the held-out samples. Beside it are the file's size, and its CPU time on one thread relative to the float file's.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

import encircle
from encircle.modes import MODES

Sample = dict[str, np.ndarray]
Count = tuple[float, float]
"""A task says how much of one sample was kept, and how much there was to keep."""
Task = Callable[[np.ndarray, np.ndarray, Sample], Count]

MASK_THRESHOLD = 0.5
CONFIDENT_SCORE, FAINT_SCORE = 0.25, 0.125
"""A confident detection needs only a faint one on the other side, since a score at the threshold may cross it."""
SUPPRESSED_OVERLAP, MATCHING_OVERLAP = 0.45, 0.75
TIMED_RUNS = 15


def top_class(result: np.ndarray, source: np.ndarray, sample: Sample) -> Count:
    """the share of samples with the same highest score"""
    is_same = result.argmax(-1) == source.argmax(-1)
    return is_same.sum(), is_same.size


def ctc_text(result: np.ndarray, source: np.ndarray, sample: Sample) -> Count:
    """1 less the character error rate of greedy CTC decoding, with class 0 as the blank"""
    ours, theirs = (
        [label for label, _ in itertools.groupby(scores.argmax(-1).ravel()) if label] for scores in (result, source)
    )
    length = max(len(ours), len(theirs))
    return length - _edit_distance(ours, theirs), length


def _edit_distance(first: Sequence[int], second: Sequence[int]) -> int:
    distances = list(range(len(second) + 1))
    for row, label in enumerate(first, 1):
        above, distances = distances, [row]
        for column, other in enumerate(second):
            distances.append(min(above[column] + (label != other), above[column + 1] + 1, distances[-1] + 1))
    return distances[-1]


def mask_overlap(result: np.ndarray, source: np.ndarray, sample: Sample) -> Count:
    """the intersection over union of the pixels with a probability above 0.5"""
    votes = (result > MASK_THRESHOLD).astype(int) + (source > MASK_THRESHOLD)
    return np.count_nonzero(votes == 2), np.count_nonzero(votes)


def embedding(result: np.ndarray, source: np.ndarray, sample: Sample) -> Count:
    """the cosine of the embeddings, each the mean of the tokens that an input attention_mask shows, or of all"""
    ours, theirs = (each.reshape(-1, each.shape[-1]).astype(np.float64) for each in (result, source))
    shown = sample["attention_mask"].ravel() != 0 if "attention_mask" in sample else slice(None)
    ours, theirs = ours[shown].mean(0), theirs[shown].mean(0)
    return ours @ theirs / (np.sqrt((ours @ ours) * (theirs @ theirs)) or 1), 1


def class_token(result: np.ndarray, source: np.ndarray, sample: Sample) -> Count:
    """the cosine of the first token's embeddings, in an output of the shape [1, tokens, features]"""
    return embedding(result[:, 0], source[:, 0], {})


def detections(result: np.ndarray, source: np.ndarray, sample: Sample) -> Count:
    """the share of both sides' objects that the other side finds too, in YOLO's output [1, 4 + classes, boxes]"""
    found = []
    for one, other in itertools.permutations((result[0].T, source[0].T)):
        for row in _objects(one):
            same_class = other[other[:, 4 + row[4:].argmax()] > FAINT_SCORE]
            found.append((_overlaps(row, same_class) > MATCHING_OVERLAP).any())
    return sum(found), len(found)


def _objects(rows: np.ndarray) -> Iterable[np.ndarray]:
    """Yield the confident rows that non-maximum suppression leaves."""
    rows = rows[rows[:, 4:].max(1) > CONFIDENT_SCORE]
    rows = rows[np.argsort(-rows[:, 4:].max(1))]
    while len(rows):
        best, rows = rows[0], rows[1:]
        yield best
        rows = rows[_overlaps(best, rows) < SUPPRESSED_OVERLAP]


def _overlaps(row: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the intersection over union of one box with many. A row starts with a box's centre and size."""
    size, sizes = row[2:4], rows[:, 2:4]
    reach = (size + sizes) / 2 - np.abs(row[:2] - rows[:, :2])
    intersections = np.minimum(reach, np.minimum(size, sizes)).clip(0).prod(1)
    return intersections / np.maximum(size.prod() + sizes.prod(1) - intersections, np.finfo(np.float32).tiny)


def next_token(result: np.ndarray, source: np.ndarray, sample: Sample) -> Count:
    """the probability mass that the two distributions of the next token share, which is 1 less their total variation"""
    weights = [np.exp(logits - logits.max(-1, keepdims=True)) for logits in (result, source)]
    shared = np.minimum(*(each / each.sum(-1, keepdims=True) for each in weights)).sum(-1)
    return shared.sum(), shared.size


TASKS: dict[str, Task] = {
    task.__name__.replace("_", "-"): task
    for task in (top_class, ctc_text, mask_overlap, embedding, class_token, detections, next_token)
}


def read_samples(path: Path) -> list[Sample]:
    with np.load(path) as file:
        arrays = {name: file[name][:, None] for name in file}
    return [dict(zip(arrays, rows, strict=True)) for rows in zip(*arrays.values(), strict=True)]


def converted(folder: Path, sample: Sample, mode: str | None, target: str) -> tuple[Callable[..., Sample], int]:
    """Return a function that runs the converted model, and the size of its file."""
    takes_data = mode and (MODES[mode].calibrates or MODES[mode].takes_gptq)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.tflite")
        encircle.convert(
            folder / "model.onnx",
            path,
            target=target,
            input_shapes={name: array.shape for name, array in sample.items()},
            unroll=True,
            quantize=mode,
            calibration=folder / "calibration.npz" if takes_data else None,
        )
        content = path.read_bytes()
    return Interpreter(model_content=content, num_threads=1).get_signature_runner(), len(content)


def relative_time(run: Callable[..., Sample], baseline: Callable[..., Sample], sample: Sample) -> float:
    """Return the median ratio of CPU times over interleaved runs, which other work on the machine hardly sways."""

    def seconds(function: Callable[..., Sample]) -> float:
        start = time.thread_time()
        function(**sample)
        return time.thread_time() - start

    return float(np.median([seconds(run) / seconds(baseline) for _ in range(TIMED_RUNS)]))


def cells(folder: Path, task: Task, modes: Sequence[str], held_out: str, target: str) -> Iterable[str]:
    """Yield the table's entry for each mode. The outputs are judged one at a time, since a decoder's are large."""
    samples, session = read_samples(folder / held_out), onnxruntime.InferenceSession(folder / "model.onnx")
    name = session.get_outputs()[0].name
    in_float, _ = converted(folder, samples[0], None, "litert")
    for mode in modes:
        try:
            run, size = converted(folder, samples[0], mode, target)
        except encircle.ConversionError as error:
            yield f"Refused: {' '.join(str(error).split())}"
            continue
        kept, total = np.sum([task(run(**each)[name], session.run([name], each)[0], each) for each in samples], 0)
        figure = f"{kept / total:.3f}" if total else "Nothing to judge"
        yield f"{figure} ({size / 2**20:.1f} MiB, {relative_time(run, in_float, samples[0]):.2f}x)"


def _folder_and_task(text: str) -> tuple[Path, str]:
    folder, _, task = text.rpartition("=")
    if not folder or task not in TASKS:
        raise argparse.ArgumentTypeError(f"'{text}' is not FOLDER=TASK, with one of {', '.join(TASKS)}")
    return Path(folder), task


def main(arguments: Sequence[str] | None = None) -> None:
    tasks = "tasks:\n" + "\n".join(f"  {name:14}{task.__doc__}" for name, task in TASKS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=tasks, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=_folder_and_task, metavar="FOLDER=TASK")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["int8", "mixed"])
    parser.add_argument("--held-out", default="held_out.npz", metavar="NAME", help="another name for that file")
    parser.add_argument("--target", default="litert", help="a target whose files LiteRT can run, such as ethos-u85")
    args = parser.parse_args(arguments)
    for folder, _ in args.models:
        for name in ("model.onnx", "calibration.npz", args.held_out):
            if not (folder / name).is_file():
                parser.error(f"{folder} has no {name}")
    print("| Model | Task |", " | ".join(f"`{mode}`" for mode in args.modes), "|")
    print("|---" * (2 + len(args.modes)) + "|")
    for folder, task in args.models:
        row = cells(folder, TASKS[task], args.modes, args.held_out, args.target)
        print(f"| {folder.name} | {task} |", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
