"""Categories and numbers beside the text."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cls_core
from cls_core.config.files import load_config
from cls_core.export import export_hf, export_onnx
from cls_core.runtime.errors import InputError
from cls_core.tasks.catalogue import read_dataset
from cls_core.train import train
from tests.tiny import FILLER, TOPICS, command, sentence

COLUMNS = {"data.text": ["body", "channel", "tier", "amount"], "data.label": "label"}


def tickets(count, seed):
    """The label needs the topic, the tier and the amount. No tokenizer here knows a tier, and every body is cut."""
    chance, rows = random.Random(seed), []
    for _ in range(count):
        topic, tier, amount = (
            chance.choice(list(TOPICS)),
            chance.choice(["free", "plus", "gold"]),
            chance.randint(1, 999),
        )
        body = " ".join([*chance.choices(TOPICS[topic], k=12), *chance.choices(FILLER, k=80)])
        label = "review" if amount > 750 else "urgent" if (tier, topic) == ("gold", "tool") else "normal"
        rows.append(
            {"body": body, "channel": chance.choice(["web", "mail"]), "tier": tier, "amount": amount, "label": label}
        )
    return pd.DataFrame(rows)


def read(table, **settings):
    table.to_csv("rows.csv", index=False)
    return read_dataset(load_config(None, {**COLUMNS, **settings}, "rows.csv"))


@pytest.fixture(scope="module")
def frozen(encoder, tmp_path_factory):
    settings = {**COLUMNS, "model.name": encoder(), "train.freeze": "all", "model.head": "kernel", "data.max_len": 32}
    return train(
        data=tickets(900, 0),
        out=tmp_path_factory.mktemp("frozen") / "m",
        overrides={**settings, "train.precision": "fp32"},
    ).folder


def test_they_count_under_a_frozen_encoder_and_in_every_runtime(frozen):
    fresh, model = tickets(300, 1), cls_core.load(frozen)
    assert min(row["recall"] for row in model.evaluate(fresh).per_class) > 0.85
    wanted = model.predict(fresh).frame()["label"].tolist()
    # As another tool would write them.
    cells = [[r.body, r.channel.upper(), f" {r.tier}", float(r.amount)] for r in fresh.itertuples()]
    assert [row["label"] for row in model.predict(cells)] == wanted
    assert model.predict(cells[:1], explain=True)[0]["words"]["for"]
    assert [row["label"] for row in cls_core.load_onnx(export_onnx(frozen, "light")).predict(fresh)] == wanted
    import mlflow

    assert mlflow.pyfunc.load_model("light").predict(fresh.drop(columns="label"))["label"].tolist() == wanted
    assert command("cls_core.predict", "light", *(part for cell in cells[0] for part in ("--text", cell))) == 0
    with pytest.raises(InputError, match="columns beside the text"):
        export_hf(frozen, "portable")


def test_a_wrong_number_is_named_and_a_blank_or_a_new_category_is_not(frozen):
    model = cls_core.load(frozen)
    assert model.predict([["saw drill", "fax", None, ""]])[0]["label"]
    Path("rows.csv").write_text("body,channel,tier,amount\nsaw,web,gold,3\nsaw,web,gold,lots\n")
    with pytest.raises(InputError, match="rows.csv, line 3: amount is 'lots'"):
        list(model.predict_file("rows.csv"))
    with pytest.raises(InputError, match="takes body, channel, tier, amount"):
        model.predict(["saw drill"])


def test_they_are_found_in_all_rows_and_can_be_named():
    table = tickets(1500, 0).sort_values("tier")
    found = read(table).columns.attributes
    assert [(a.name, a.categories) for a in found] == [
        ("channel", ("mail", "web")),
        ("tier", ("free", "gold", "plus")),
        ("amount", ()),
    ]
    assert [a.name for a in read(table[:99], **{"data.attributes": "amount"}).columns.attributes] == ["amount"]
    assert read(table[:99], **{"data.attributes": [], "data.text": ["body", "tier"]}).columns.is_pair
    chance = random.Random(0)
    assert read(
        table[:99].assign(tier=[sentence(chance, ["bird"]) for _ in range(99)]), **{"data.text": ["body", "tier"]}
    ).columns.is_pair
    with pytest.raises(InputError, match="must name some of the columns in data.text"):
        read(table[:99], **{"data.attributes": "label"})


def test_one_body_stays_on_one_side_whatever_stands_beside_it():
    table = tickets(60, 0)
    dataset = read(pd.concat([table, table.assign(tier="free", amount=1)]))
    assert not np.isin(dataset.dev.inputs.prose[0], dataset.train.inputs.prose[0]).any()


@pytest.mark.parametrize("cell", ["1,200", "1,200.50", "12 EUR", "about 5", "inf"])
def test_a_misspelt_number_is_named_and_does_not_turn_its_column_into_text(cell):
    table = tickets(60, 0).astype({"amount": object})
    table.loc[3, "amount"] = cell
    with pytest.raises(InputError, match=f"line 5: amount is '{cell}'"):
        read(table)
    table.loc[3, "amount"] = "#DIV/0!"
    assert read(table).columns.attributes[-1].knots
