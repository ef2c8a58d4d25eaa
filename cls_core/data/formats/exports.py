"""The exports of labelling tools, turned into plain records. Labels become flags, `{label: 1}`."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cls_core.config.yaml_text import parse_yaml
from cls_core.data.formats.archives import Entry
from cls_core.data.formats.table import ReadOptions, Table, column_key
from cls_core.runtime.decoding import open_text
from cls_core.runtime.errors import InputError

Record = dict[str, Any]
Converter = Callable[[Record], Record]

# In Rasa's examples: [text](entity), [text]{"entity": ...} or [text][{...}, {...}].
_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]*\)|\{[^{}]*\}|\[\{[^\[\]]*\}\])")


def _objects(value: Any) -> list[Record]:
    return [member for member in value if isinstance(member, dict)] if isinstance(value, list) else []


def _flags(labels: Any) -> Record | None:
    return dict.fromkeys(map(str, labels), 1) if isinstance(labels, list) else None


def _answers(annotation: Record) -> dict[str, Any]:
    """By the name of the control that asked. Choices are a sorted tuple, so that answers can be counted."""
    found = {}
    for result in _objects(annotation.get("result")):
        value = result["value"] if isinstance(result.get("value"), dict) else {}
        answer = value.get("rating", value.get("number"))
        if isinstance(value.get("choices"), list):
            answer = tuple(sorted(map(str, value["choices"])))
        if isinstance(answer, tuple | int | float):
            found[column_key(result.get("from_name"))] = answer
    return found


def _annotations(task: Record) -> list[Record]:
    done = [a for a in _objects(task.get("annotations") or task.get("completions")) if not a.get("was_cancelled")]
    return [annotation for annotation in done if annotation.get("ground_truth")] or done


def _label_studio(sample: Sequence[Record]) -> Converter | None:
    if not all(isinstance(task.get("data"), dict) and task.keys() & {"annotations", "completions"} for task in sample):
        return None
    controls = list(dict.fromkeys(name for task in sample for a in _annotations(task) for name in _answers(a)))

    def convert(task: Record) -> Record:
        record = {"id": task.get("id"), **(task["data"] if isinstance(task.get("data"), dict) else {})}
        answers = list(map(_answers, _annotations(task)))
        for control in controls or {name for found in answers for name in found}:
            # Where people disagree the majority decides, and a tie leaves the row without a label.
            votes = Counter(found[control] for found in answers if control in found).most_common(2)
            answer = votes[0][0] if votes and (len(votes) == 1 or votes[0][1] > votes[1][1]) else None
            record[control if len(controls) > 1 else "label"] = (
                _flags([*answer]) if isinstance(answer, tuple) else answer
            )
        return {"label": None, **record} if len(controls) <= 1 else record

    return convert


def _prodigy(sample: Sequence[Record]) -> Converter | None:
    def answer(record: Record) -> str:
        return column_key(record.get("answer"))

    if 2 * sum(answer(record) in ("accept", "reject", "ignore") for record in sample) <= len(sample):
        return None
    if not any(record.keys() & {"label", "accept"} for record in sample):
        return None
    # With one label throughout, the question was yes or no. With several, a rejection does not say what is right.
    is_binary = len({str(record.get("label")) for record in sample}) == 1 and "label" in sample[0]

    def convert(record: Record) -> Record:
        label = _flags(record["accept"]) if "accept" in record else record.get("label")
        if answer(record) != "accept":
            label = f"not {label}" if is_binary and answer(record) == "reject" else None
        return {**{k: v for k, v in record.items() if k not in ("accept", "answer", "options")}, "label": label}

    return convert


def _doccano(sample: Sequence[Record]) -> Converter | None:
    def is_its(record: Record) -> bool:
        return isinstance(record.get("label"), list) and ("Comments" in record or record.keys() >= {"id", "data"})

    if not all(map(is_its, sample)):
        return None
    # It writes a list in any case, and an empty one for a row that nobody has labelled.
    is_single = all(len(record["label"]) <= 1 for record in sample)

    def convert(record: Record) -> Record:
        label = _flags(record.get("label"))
        plain = {"text" if k == "data" and "text" not in record else k: v for k, v in record.items() if k != "Comments"}
        return {**plain, "label": (label or None) if is_single else label}

    return convert


def find_export(sample: Sequence[Record]) -> tuple[str, Converter] | None:
    tools = {"Label Studio": _label_studio, "Prodigy": _prodigy, "doccano": _doccano}
    return next(((f"as {tool}'s export", found) for tool, test in tools.items() if (found := test(sample))), None)


def _rasa_examples(block: Record) -> Iterator[str]:
    examples = block.get("examples")
    if isinstance(examples, str):
        yield from (line.strip().removeprefix("-") for line in examples.splitlines() if line.strip().startswith("-"))
    yield from (str(example.get("text", "")) for example in _objects(examples))


def read_rasa(entry: Entry, options: ReadOptions) -> Table:
    with open_text(entry.path, options.encoding) as text:
        content = parse_yaml(text.read(), entry.source)
    # Synonyms, regular expressions and look-up tables are in the same list.
    intents = [block for block in _objects(isinstance(content, dict) and content.get("nlu")) if "intent" in block]
    rows = [
        (_ENTITY.sub(r"\1", example), str(block["intent"])) for block in intents for example in _rasa_examples(block)
    ]
    if not rows:
        raise InputError(f"{entry.source} has no `nlu` list of intents with examples. Give Rasa's nlu.yml, or a table.")
    return Table(entry.source, ["text", "intent"], 2, enumerate(rows, start=1), "example", ["as Rasa's NLU data"])
