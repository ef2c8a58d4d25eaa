"""Turns an exported ONNX graph's encoder into 8-bit weights, and measures what that costs on labelled rows."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cls_core.data.dataset import Split
from cls_core.data.frames import is_path
from cls_core.data.splitting import hold_out, sample_rows
from cls_core.data.texts import Texts
from cls_core.exports.onnx_export import Exportable
from cls_core.exports.onnx_running import GRAPH, Session
from cls_core.runtime.errors import InputError, WorkFailed
from cls_core.runtime.patching import attribute
from cls_core.scoring.metrics import direction
from cls_core.scoring.problem import Problem
from cls_core.tasks.catalogue import read_dataset

MOST_LOSS = 0.01
# For the share of predictions that change, and for the mean change of a probability, on which thresholds rest.
CLOSE_ENOUGH = 0.02
_MOST_ROWS = 1000

# Whether a product of so many inputs and outputs scales its input block by block, and not as a whole.
ByBlocks = Callable[[int, int], bool]
# Fastest first. One scale for a whole input fails where a few values are huge, as they are in larger encoders after
# the wide layer of each feed-forward block.
FORMS: tuple[ByBlocks, ...] = (lambda *_: False, lambda inputs, outputs: inputs > outputs, lambda *_: True)


@dataclass(frozen=True)
class Quantised:
    """Each pair is before and after."""

    rows: str
    megabytes: tuple[float, float]
    texts_per_second: tuple[float, float]
    metric: str
    scores: tuple[float, float]
    # The share of predictions that changed or, for a regression, their mean change.
    change: float

    def describe(self) -> str:
        return (
            f"size: {self.megabytes[0]:,.1f} MB, now {self.megabytes[1]:,.1f} MB\n"
            f"speed: {self.texts_per_second[0]:,.0f} texts/s, now {self.texts_per_second[1]:,.0f}\n"
            f"{self.metric} on {self.rows}: {self.scores[0]:.4f}, now {self.scores[1]:.4f}\n"
            f"change in predictions: {self.change:.4f}"
        )


@dataclass(frozen=True)
class Checks:
    """The texts that choose among the forms, and other rows, new to the model, on which the choice is scored."""

    choosing: Texts
    scored: Split
    problem: Problem
    name: str


def check_rows(model: Exportable, data: str | Path | None) -> Checks:
    """From the two halves of `data`. Without it, the model's training texts choose and its test or dev rows score."""
    if data is not None:
        split, problem, _ = model.predictor.read_labelled(data)
        split, name = (
            split.take(model.predictor.unseen(split, data)[0]),
            f"rows of {data if is_path(data) else 'the table'}",
        )
        scored, choosing = map(split.take, hold_out(split, problem, 0.5, str(data)))
    else:
        remedy = "Give labelled rows that it was not trained on with --data FILE."
        try:
            dataset = read_dataset(model.description.config)
        except InputError as error:
            raise InputError(f"int8 is checked on the model's data, which cannot be read: {error} {remedy}") from None
        if not dataset.test and model.config.data.fold_dev:
            raise InputError(
                f"int8 is checked on held-out rows, and {model.folder} was trained on all its data. {remedy}"
            )
        problem, name = dataset.problem, "test rows" if dataset.test else "dev rows"
        if problem.names != model.description.problem.names:
            raise InputError(f"The data of {model.folder} has other labels now. {remedy}")
        # A model is surer of the texts that it was trained on, so dev is the stricter judge where it is free.
        choosing = dataset.dev if dataset.test and not model.config.data.fold_dev else dataset.train
        scored = dataset.test or dataset.dev
        scored = scored.take(model.predictor.unseen(scored, f"the {name}")[0])
    choosing, scored = (split.take(sample_rows(split, problem, _MOST_ROWS)) for split in (choosing, scored))
    assert isinstance(choosing.inputs, Texts)
    return Checks(choosing.inputs, scored, problem, f"{len(scored):,} {name}")


def _run(graph: Path, texts: Texts) -> tuple[np.ndarray, float]:
    """The scores, and the texts per second."""
    session, started = Session(graph), time.perf_counter()
    return session.run(texts)[0].astype(float), len(texts) / (time.perf_counter() - started)


def _quantise_by_blocks(path: Path, names: set[str]) -> None:
    import onnx

    # The module would otherwise set up the caller's logging as it is imported.
    with attribute(logging, "basicConfig", lambda **_: None):
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    graph = onnx.load(path)
    others = [node.name for node in graph.graph.node if node.name not in names]
    # Level 4 multiplies in 8 bits too.
    quantiser = MatMulNBitsQuantizer(graph, bits=8, is_symmetric=True, accuracy_level=4, nodes_to_exclude=others)
    quantiser.process()
    onnx.save(quantiser.model.model, path)


def write_int8(source: Path, target: Path, by_blocks: ByBlocks) -> None:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    graph = onnx.load(source)
    # The exporter's notes on shapes do not all survive the quantiser's own inference.
    del graph.graph.value_info[:]
    # The head stays in fp32: a kernel head's large weights cancel each other, which 8 bits cannot follow.
    last_norm = max(index for index, node in enumerate(graph.graph.node) if node.op_type == "LayerNormalization")
    encoder = list(graph.graph.node)[:last_norm]
    shapes = {weight.name: weight.dims for weight in graph.graph.initializer}
    products = [node for node in encoder if node.op_type == "MatMul" and node.input[1] in shapes]
    blocked = {node.name for node in products if by_blocks(*shapes[node.input[1]])}
    logging.disable(logging.WARNING)
    try:
        names = [node.name for node in encoder if node.name not in blocked]
        # With the full range, an x86 processor without VNNI overflows its 16-bit sums, and says nothing.
        quantize_dynamic(
            graph,
            target,
            ["MatMul", "Gather"],
            per_channel=True,
            reduce_range=True,
            weight_type=QuantType.QInt8,
            nodes_to_quantize=names,
        )
        if blocked:
            _quantise_by_blocks(target, blocked)
    finally:
        logging.disable(logging.NOTSET)


def _megabytes(graph: Path) -> float:
    return sum(file.stat().st_size for file in graph.parent.glob(f"{graph.name}*")) / 1e6


def _change(before: np.ndarray, after: np.ndarray, problem: Problem) -> float:
    return float(np.mean(problem.mistakes(after, before) if problem.names else np.abs(after - before)))


def quantise(model: Exportable, out: Path, checks: Checks) -> Quantised:
    """Replace the graph in `out` by the fastest form that stays close to it, unless that loses a point."""
    split, problem = checks.scored, checks.problem
    assert isinstance(split.inputs, Texts)
    # The graph has applied the offsets already.
    plain, small, calibration = out / GRAPH, out / f"int8-{GRAPH}", replace(model.description.calibration, offsets=[])
    plain_scores, _ = _run(plain, checks.choosing)
    for form in FORMS:
        write_int8(plain, small, form)
        scores, _ = _run(small, checks.choosing)
        change = _change(problem.decide(plain_scores, calibration), problem.decide(scores, calibration), problem)
        drift = np.abs(scores - plain_scores).max(axis=1).mean() / problem.score_unit
        if max(drift, change if problem.names else 0) <= CLOSE_ENOUGH:
            break
    # A point means nothing for a squared error.
    metric = problem.plain_metric(model.config.train.metric)
    metric = metric if direction(metric) > 0 else problem.metrics[0]
    (plain_scores, plain_speed), (scores, speed) = _run(plain, split.inputs), _run(small, split.inputs)
    before, after = problem.decide(plain_scores, calibration), problem.decide(scores, calibration)
    was, now = (problem.measure(predicted, split.targets)[metric] for predicted in (before, after))
    sizes = _megabytes(plain), _megabytes(small)
    found = Quantised(checks.name, sizes, (plain_speed, speed), metric, (was, now), _change(before, after, problem))
    if was - now > MOST_LOSS + 1e-9:
        raise WorkFailed(
            f"int8 loses more than a point, so it was not kept. Export without --int8.\n{found.describe()}"
        )
    for file in out.glob(f"{GRAPH}*"):
        file.unlink()
    small.rename(plain)
    return found
