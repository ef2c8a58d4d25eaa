"""Groups, times and near-duplicates hold for every split and fold."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from cls_core.config.files import load_config
from cls_core.data.dataset import Dataset, Split
from cls_core.data.dates import read_times
from cls_core.data.near_duplicates import find_groups
from cls_core.data.splitting import folds, hold_out
from cls_core.data.texts import Texts
from cls_core.runtime.errors import InputError
from cls_core.scoring.single_label import SingleLabel
from cls_core.tasks.catalogue import read_dataset

PROBLEM = SingleLabel(list("abcd"))


def split_of(groups, targets, times=None):
    return Split(Texts(([""] * len(targets),)), np.array(targets), np.array(groups), None, times)


def test_the_split_is_stratified_on_sorted_data():
    targets = np.repeat([0, 1, 2], [100, 50, 10])
    _, dev = hold_out(split_of(range(160), targets), PROBLEM, 0.2, "file")
    assert np.bincount(targets[dev]).tolist() == [20, 10, 2]


@given(
    st.lists(st.tuples(st.integers(0, 60), st.integers(0, 3), st.integers(0, 99)), min_size=40, max_size=80),
    st.booleans(),
)
def test_every_split_and_fold_keeps_groups_together_and_time_in_order(rows, timed):
    groups, targets, times = np.array(rows).T
    assume(len(set(groups)) > 25 and len(set(times)) > 25)
    whole = split_of(groups, targets, times.astype(float) if timed else None)
    train, dev = hold_out(whole, PROBLEM, None, "file")
    if not timed:
        assert sorted([*train, *dev]) == list(range(len(rows))) and set(targets[train]) == set(targets)
    dataset = Dataset(whole.take(train), whole.take(dev), None, PROBLEM, dev_is_held_out=True)
    found, known = folds(dataset, 5), dataset.known
    scored = np.concatenate([held for _, held in found])
    assert len(set(scored)) == len(scored) and (timed or len(found) == 5)
    for kept, held in found:
        assert not set(known.groups[kept]) & set(known.groups[held])
        assert not timed or known.times[kept].max() < known.times[held].min()


def test_a_given_dev_file_is_in_no_fold():
    dataset = Dataset(split_of(range(30), [0, 1] * 15), split_of([30, 31], [0, 1]), None, PROBLEM)
    assert [sorted([*kept, *held]) for kept, held in folds(dataset, 3)] == [list(range(30))] * 3


@pytest.mark.parametrize(
    ("first", "second", "together"),
    [
        ("My card hasn't come yet.", "my card hasnt come yet", True),
        ("Hi team, my card is lost", "Good morning! My card is lost. Thanks", True),
        ("Meine Karte ist nicht da", "Guten Tag, meine Karte ist nicht da!", True),
        ("我的卡还没有到", "你好，我的卡还没有到！", True),
        ("my card is lost", "my card is late", False),
        ("good", "not good", False),
    ],
)
def test_near_duplicates(first, second, together):
    assert (len(set(find_groups(Texts(([first, second],))))) == 1) == together


def export(**settings):
    header = "id,when,customer,hours,subject,body,label\n"
    rows = [
        f"{n},{n % 28 + 1}/{n // 28 + 1}/2025,c{n // 3},{n % 4},s{n},customer c{n // 3} row {n},{'ab'[n % 2]}"
        for n in range(150)
    ]
    Path("rows.csv").write_text(header + "\n".join([*rows, *(f"{n},1/1/2025,,1,,rare {n},odd" for n in range(3))]))
    return read_dataset(load_config(None, {"data": {"text": "body", "test_fraction": 0.2, **settings}}, "rows.csv"))


def words(split, position):
    return {text.split()[position] for text in split.inputs.columns[0] if text.startswith("customer")}


def test_customers_stay_on_one_side_and_a_rare_class_in_train():
    data = export(group="customer")
    sides = [words(split, 1) for split in (data.train, data.dev, data.test)]
    assert sum(map(len, sides)) == 50 and len(data.test) == pytest.approx(30, abs=4)
    assert data.problem.support(data.train.targets)[-1] == 3 and "have no dev rows: odd." in " ".join(data.notes)


def test_dev_and_test_are_the_latest_rows_and_share_no_customer():
    data = export(time="when", group="customer")
    train, dev, test = ([*map(int, words(split, 3))] for split in (data.train, data.dev, data.test))
    assert max(train) < min(dev) <= max(dev) < min(test) and max(test) == 149
    assert not words(data.train, 1) & words(data.dev, 1) and not words(data.known, 1) & words(data.test, 1)


def test_weights_are_read_and_a_bad_one_is_named():
    assert set(export(weight="hours").train.weights) == {0, 1, 2, 3}
    with pytest.raises(InputError, match="line 2: the weight 'c0' is not a plain number"):
        export(weight="customer")


@pytest.mark.parametrize(
    "dates",
    [
        ["2025-01-31", "2025-02-01 09:00:00", "2025-02-01T09:30:00-02:00"],
        ["31/01/2025", "01/02/2025", "2/2/25 10:00"],
        ["1/31/2025", "2/1/2025 9:00 AM", "2/1/2025 1:00 PM"],
        ["31.01.2025", "01.02.2025", "02.03.2025"],
        ["Jan 31, 2025", "1 February 2025", "Sun, 02 Feb 2025 10:00:00 +0000"],
        ["20250131", "20250201", "20251101"],
    ],
)
def test_dates_in_the_usual_spellings(dates):
    assert (np.diff(read_times(dates, str)) > 0).all()


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        (["01/02/2025", "03/04/2025"], "0: .*ambiguous"),
        (["31/01/2025", "01/30/2025"], "1: .*another order"),
        (["2025-01-31", "soon"], "1: 'soon'.*not a date"),
        (["2025-01-31", "March 3"], "not a date"),
        (["2025-01-31", ""], "1: .*empty"),
    ],
)
def test_doubtful_dates_are_refused(dates, message):
    with pytest.raises(InputError, match=message):
        read_times(dates, str)


def test_advice_offers_no_unrelated_word():
    with pytest.raises(InputError, match="label_smoothing is not a setting. See"):
        load_config(None, {"train.label_smoothing": 0.1})


def test_naming_a_dev_file_beside_the_data_works_as_advised():
    for name in ("set/train.csv", "set/dev_a.csv", "set/dev_b.csv"):
        Path("set").mkdir(exist_ok=True)
        Path(name).write_text("text,label\n" + "".join(f"{name} {n},{n % 2}\n" for n in range(9)))
    with pytest.raises(InputError, match="data.dev"):
        read_dataset(load_config(data="set"))
    assert "dev_b" in read_dataset(load_config(None, {"data.dev": "set/dev_b.csv"}, "set")).dev.inputs.describe(0)


@pytest.mark.parametrize("joined", [False, True])
def test_a_reply_stays_with_the_message_that_it_repeats(joined):
    mails = [
        ("Help", "Can I get my money back?"),
        ("Re: Help", "Hi, Can I get my money back? Thanks"),
        ("RE: Fwd: help", "Again: Can I get my money back? Please reply."),
        ("Re: Help", "My card has not arrived. Any update?"),
        ("Re: Re: Help", "Again: My card has not arrived."),
        ("", "The app logs me out."),
        ("Re:", "The app logs me out. Any update?"),
        ("Help", "Where do I find my PIN?"),
    ]
    texts = Texts.of([*map(list, zip(*mails, strict=True)), *[[""] * 8] * joined])
    assert np.unique(find_groups(texts), return_inverse=True)[1].tolist() == [0, 0, 0, 1, 1, 2, 2, 3]
    assert len(set(find_groups(texts, joins_replies=False))) > 5
