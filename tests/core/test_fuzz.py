"""Damaged files give rows or an `InputError`, and never a traceback. `FUZZ_ROUNDS=5000` runs it for longer."""

import os
import random
from contextlib import suppress
from pathlib import Path

import pytest

from cls_core.config.files import load_config, parse_assignments
from cls_core.runtime.errors import InputError
from cls_core.tasks.catalogue import read_dataset
from tests.core.test_layouts import QUESTIONS, SEVERAL, SINGLE, save

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "15"))
PIECES = [
    *(bytes([byte]) for byte in b'",;|\t\n\r[]{}:\\ 01-.#\0\xff'),
    *(
        b"null",
        b"[[1]]",
        b'{"a": {}}',
        b"1e999",
        b"__label__",
        b"\xef\xbb\xbf",
        b"\\ud83d",
        b"true",
        b"*a",
        b"&a",
        b"<<: ",
    ),
]
FILES = {
    **{
        name: write
        for name, write in SINGLE.items()
        if name not in ("shards", "class folders") and "parallel" not in name
    },
    **{f"several: {name}": write for name, write in SEVERAL.items()},
    **{f"question {n}": lambda content=entry[0]: save("a.csv", content) for n, entry in enumerate(QUESTIONS)},
}


def damaged(content, chance):
    for _ in range(chance.randint(1, 4)):
        start = chance.randrange(len(content) + 1) // chance.choice([1, 1, 20])
        end, piece = start + chance.choice([0, 1, 1, 8, len(content) // 3]), chance.choice([b"", *PIECES])
        # Changing a piece everywhere keeps the file consistent, and so gets past the first checks.
        everywhere = chance.random() < 0.3 and content[start : start + chance.randint(1, 9)]
        content = content.replace(everywhere, piece) if everywhere else content[:start] + piece + content[end:]
    return content


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_data_file(name):
    path, chance = Path(FILES[name]()), random.Random(name)
    whole = path.read_bytes()
    for _ in range(ROUNDS):
        path.write_bytes(damaged(whole, chance))
        problem = chance.choice([None, None, "single_label", "multi_label", "regression"])
        try:
            assert len(read_dataset(load_config(None, {"data.problem": problem}, path)).train)
        except InputError as error:
            assert path.name in str(error)


def test_damaged_settings():
    chance, whole = (
        random.Random(0),
        b"data: &a {path: a.csv, text: [x, y]}\ntrain:\n  lr: 2e-5\n  freeze: 0.5\nmodel.layers: 3\n",
    )
    for _ in range(20 * ROUNDS):
        Path("run.yaml").write_bytes(content := damaged(whole, chance))
        with suppress(InputError):
            assert load_config("run.yaml").train.lr >= 0
        with suppress(InputError):
            assert load_config(None, parse_assignments([f"data.text={content[:20].decode(errors='replace')}"])).data
