import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cls_core.config.files import parse_config
from cls_core.config.sections import Train
from cls_core.runtime.errors import InputError, Problems
from tests.tiny import command
from tune.planning.checks import make_plan
from tune.planning.request import SHIPPED_SPACES, Request
from tune.planning.resources import GPU_NODE_TO_COME, Node, choose_placement
from tune.planning.search_file import read_search_file
from tune.planning.space_parsing import parse_space
from tune.study.settings import SearchSettings

ATTACKS = {
    "adversarial.epsilon": {"low": 0.1, "high": 2.0, "log": True, "when": {"adversarial.method": ["fgm", "pgd"]}},
    "adversarial.steps": [2, 3],
    "adversarial.method": ["none", "fgm", "pgd"],
}


def plan(path, **overrides):
    return make_plan(Request(path, overrides=overrides), local=True)


@pytest.mark.parametrize("path", sorted(SHIPPED_SPACES.glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_spaces_are_valid_and_found_by_name(path):
    space = read_search_file(Request(path.name), problems := Problems()).space
    assert not problems.found and space.dimensions
    assert space.base.data.path is None or Path(space.base.data.path).is_dir()


def test_all_problems_are_reported_together_and_nothing_is_written(write_space, capsys):
    space = {"model.poolng": ["cls"], "model.pooling": ["avg"], "adversarial.steps": [2, 3]}
    path = write_space(space, {"train.epoch": 1, "data.path": "missing.csv"}, trails=3)
    assert command("tune.search", "--space", path) == 2
    error = capsys.readouterr().err
    for expected in (
        "Did you mean model.pooling?",
        "model.pooling cannot be 'avg'",
        "adversarial.steps can never have an effect",
        "Did you mean train.epochs?",
        "Did you mean search.trials?",
        "missing.csv does not exist",
    ):
        assert expected in error
    assert not Path("mlruns").exists()


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"train.lr": {"low": 1, "high": 0.1}}, "Make low the smaller"),
        ({"train.lr": {"low": 0, "high": 1, "log": True}}, "needs a low above 0"),
        ({"train.lr": 0.1}, "Put the fixed 0.1 in base"),
        ({"train.lr": {"low": 0.1, "hihg": 1}}, "Did you mean high"),
        ({"model.dropout": {"low": 0, "high": 2}}, "model.dropout cannot be 2"),
        ({"model.pooling": []}, "empty list"),
        ({"train.lr": {"low": 0.1, "high": 1, "log": "y"}}, "Write true or false"),
        ({"data.test": ["a.csv"]}, "must not influence"),
        ({"model.layers": [[0], [7]]}, "has layers 0 to 1, not 7"),
        ({"model.chunk_pooling": ["mean", "max"]}, "can never have an effect"),
    ],
)
def test_bad_spaces_are_named(write_space, space, message):
    with pytest.raises(InputError, match=message):
        plan(write_space(space))


def test_setting_a_key_pins_it_and_drops_what_cannot_apply(write_space):
    assert plan(write_space(ATTACKS), **{"adversarial.method": "fgm"}).space.keys == ["adversarial.epsilon"]


@given(st.integers(0, 1000))
def test_a_key_is_drawn_exactly_when_it_has_an_effect(write_space, seed):
    space, chance = read_search_file(Request(write_space(ATTACKS)), Problems()).space, random.Random(seed)
    point = space.draw(lambda dimension: chance.choice(dimension.checked_values()))
    assert point.keys() == ATTACKS.keys() & space.base.replace(point).effective().keys()


def test_a_dry_run_prints_the_plan_and_writes_nothing(write_space, capsys):
    assert command("tune.search", "--space", write_space(), "--trials", 7, "--dry-run") == 0
    printed = capsys.readouterr().out
    assert "7 trials" in printed and "trial(s) at once" in printed and "48 train" in printed
    assert [path.name for path in Path().iterdir()] == ["space.yaml"]


def test_resources_that_cannot_be_met_and_too_many_trials_exit_2(write_space, capsys):
    path = write_space(base={"train.device": "auto"})
    assert command("tune.search", "--space", path, "--set", "search.resources={gpu: 1, cpu: 4096}") == 2
    assert "asks for 4096 CPU and 1 GPU, but this machine has" in capsys.readouterr().err
    assert command("tune.search", "--space", path, "--trials", 10_001) == 2


def test_a_gpu_request_on_a_cpu_machine_is_refused_unless_it_may_wait(write_space):
    train, nodes = plan(write_space(base={"train.device": "auto"})).space.base.train, [Node("laptop", 8, 0)]
    with pytest.raises(InputError, match="0.5 GPU, but laptop has 8 CPU and 0 GPU"):
        choose_placement(SearchSettings(resources={"gpu": 0.5}), train, nodes)
    placement = choose_placement(SearchSettings(resources={"gpu": 0.4}, wait_for_resources=True), train, nodes)
    assert placement.slots([Node("box", 16, 2)]) == 4


@pytest.mark.parametrize(("waits", "gpu"), [(True, 1), (False, 0)])
def test_a_search_that_waits_asks_for_gpus_that_are_scaled_to_zero(waits, gpu):
    nodes = [Node("head", 4, 0), GPU_NODE_TO_COME]
    assert choose_placement(SearchSettings(wait_for_resources=waits), Train(), nodes).gpu == gpu


def test_a_graph_space_without_the_encoder_key_has_no_condition_on_it():
    # A stored study would refuse to go on with one.
    space = parse_space({"model.layers": [1, 2]}, parse_config({"task": "graph"}), [], "space", Path())
    assert not space.dimensions[0].when
