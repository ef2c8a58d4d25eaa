"""An encoder is chosen by the data's language, and used as its makers defined it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import cls_core
from cls_core.config.files import load_config
from cls_core.data.texts import Texts
from cls_core.encoders import catalogue
from cls_core.export import export_hf, export_onnx
from cls_core.runs import training_run
from cls_core.runtime.errors import InputError
from cls_core.train import train
from tests.tiny import make_trainer

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Where is the parcel that you sent me", "sentence-transformers/all-MiniLM-L6-v2"),
        ("Wo ist das Paket, das Sie mir geschickt haben", MULTILINGUAL),
        ("Waar is het pakket dat u mij heeft gestuurd", MULTILINGUAL),
        ("東京駅前の道路を大型車両が走行中です", MULTILINGUAL),
    ],
)
def test_a_training_that_names_no_encoder_gets_one_for_its_language(text, expected, monkeypatch):
    Path("rows.csv").write_text("text,label\n" + "".join(f'"{text} {n}",{"ab"[n % 2]}\n' for n in range(20)), "utf-8")
    monkeypatch.setattr(training_run, "prepare_dataset", lambda dataset, _: dataset)
    monkeypatch.setattr("transformers.utils.cached_file", lambda *_: "commit/config.json")
    assert training_run.prepared(load_config(None, {}, "rows.csv"))[0].model.name == expected


def screened(*columns):
    found = catalogue.candidate_encoders(Texts(tuple([text] * 5 for text in columns)))
    return [Path(name).name for name in found.names[: found.most]]


@pytest.fixture
def token_counts(monkeypatch):
    """Tokens a word, by a part of the encoder's name. A tokenizer that is not listed must not be fetched."""
    counts = {"MiniLM": 1.1}
    monkeypatch.setattr(catalogue, "tokens_per_word", lambda name, _: next(counts[k] for k in counts if k in name))
    return counts


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Where is the parcel that you sent?", "e5-base-v2"),
        ("@shop where is the parcel that you sent?", "twitter-roberta-base-2022-154m"),
        ("我的包裹在哪里", "bert-base-chinese"),
        ("Где моя посылка, которую вы отправили", "ruBert-base"),
        ("Ich habe meine Bestellung nicht erhalten", "gbert-base"),
        ("Je n'ai pas encore reçu ma commande", "camembert-base"),
        ("मेरा पार्सल अभी तक नहीं आया है", "muril-base-cased"),
        ("東京駅前道路の大型車両", "modernbert-ja-130m"),
        ("Tôi chưa nhận được gói hàng của mình", "multilingual-e5-base"),
    ],
)
def test_the_encoder_after_the_default_follows_the_language_and_the_domain(text, expected, token_counts):
    assert screened(text)[1] == expected


def test_every_language_of_the_catalogue_can_be_detected():
    listed = {code for entry in catalogue.entries() if entry.languages != "many" for code in entry.languages}
    assert len(listed) > 20 and listed <= set(catalogue._detector().nb_classes)


def test_pairs_add_cross_encoders_and_keep_the_best_general_ones(token_counts):
    text = "Where is the parcel that you sent?"
    assert set(screened(text, text)) >= {"nli-MiniLM2-L6-H768", *screened(text)[:3]}
    assert "nli-MiniLM2-L6-H768" not in screened(text)


@pytest.mark.parametrize(
    ("medical", "scientific", "expected"),
    [(1.1, 1.2, "BiomedNLP"), (1.3, 1.2, "scibert"), (np.inf, 1.2, "scibert"), (1.6, np.inf, "e5-base")],
)
def test_technical_words_bring_the_encoder_whose_tokenizer_fits_them_best(token_counts, medical, scientific, expected):
    token_counts.update({"MiniLM": 1.5, "Biomed": medical, "scibert": scientific})
    assert screened("The drug inhibits the phosphorylation of this kinase")[1].startswith(expected)


def test_the_fit_of_a_tokenizer_is_counted_without_its_special_tokens(encoder):
    assert catalogue.tokens_per_word(encoder(), ["the", "the the"]) == 1.5
    assert catalogue.tokens_per_word("./missing", ["the"]) == np.inf


def sentence_encoder(source, mode, widths=()):
    torch.manual_seed(0)
    dense = [modules.Dense(*pair) for pair in zip((16, *widths), widths, strict=False)]
    parts = [modules.Transformer(source), modules.Pooling(16, mode), *dense, modules.Normalize()]
    (model := SentenceTransformer(modules=parts, device="cpu")).save("sentences", create_model_card=False)
    return model


@pytest.mark.parametrize(("mode", "widths"), [("cls", ()), ("max", ()), ("mean", (12, 8))])
def test_the_features_are_the_sentence_encoders_own_vectors(text_run, encoder, mode, widths):
    theirs = sentence_encoder(encoder(), mode, widths)
    trainer = make_trainer({**text_run, "model.name": "./sentences", "train.freeze": "all"})
    expected = theirs.encode(trainer.setup.rows.inputs.columns[0])
    np.testing.assert_allclose(torch.nn.functional.normalize(trainer.frozen_features()), expected, atol=1e-5)


def test_dense_layers_are_trained_saved_exported_and_handed_on(text_run, encoder, texts):
    sentence_encoder(encoder(), "cls", (8,))
    trained = train(overrides={**text_run, "model.name": "./sentences"})
    first = load_file("sentences/2_Dense/model.safetensors")["linear.weight"]
    shutil.rmtree("sentences")
    model = cls_core.load("model")
    assert not torch.equal(model.network.projection[0].weight, first)
    assert model.evaluate(texts() / "dev.csv").metrics == pytest.approx(trained.metrics["dev"], abs=1e-5)
    # Each export checks itself against `predict`.
    export_hf("model", "hf"), export_onnx("model", "onnx")
    further = make_trainer({**text_run, "model.name": "./model"})
    assert torch.equal(further.network.projection[0].weight, model.network.projection[0].weight)


def test_a_pooling_that_we_lack_is_refused_until_another_is_chosen(text_run, encoder):
    sentence_encoder(encoder(), "lasttoken")
    with pytest.raises(InputError, match="uses the Pooling module lasttoken.*Choose cls"):
        train(overrides={**text_run, "model.name": "./sentences"})
    assert train(overrides={**text_run, "model.name": "./sentences", "model.pooling": "mean"}).metrics["dev"]


def test_e5_is_known_under_another_name(text_run, encoder):
    path = shutil.copytree(encoder(), Path("renamed")) / "model.safetensors"
    weights = load_file(path)
    # As in intfloat/e5-small-v2.
    weights["embeddings.LayerNorm.weight"][:4] = torch.tensor([0.591796875, 0.56591796875, 0.62841796875, 0.623046875])
    save_file(weights, path)
    for name, prefix in (("./renamed", "query: "), (encoder(), "")):
        network = make_trainer({**text_run, "model.name": name}).network
        assert network.backbone.prefix(network.config.model) == prefix


@pytest.mark.parametrize(("family", "kind"), [("bert", "BertForMaskedLM"), ("distilbert", "DistilBertModel")])
def test_a_checkpoint_that_names_its_class_and_not_its_family_loads(text_run, encoder, family, kind):
    path = shutil.copytree(encoder(family), Path("old")) / "config.json"
    stated = {key: value for key, value in json.loads(path.read_text()).items() if key != "model_type"}
    path.write_text(json.dumps({**stated, "architectures": [kind]}))
    old, new = (
        train(overrides={**text_run, "model.name": n}, out=o) for n, o in (("./old", "a"), (encoder(family), "b"))
    )
    assert old.metrics["test"] == new.metrics["test"]
