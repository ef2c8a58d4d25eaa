"""Writes DeBERTa-v3-base with random weights, for timing. `python -m benchmarks.random_deberta FOLDER TRAIN.csv`."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
from transformers import AutoModel, DebertaV2Config

VERSION_3 = {
    "relative_attention": True,
    "position_buckets": 256,
    "share_att_key": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_biased_input": False,
    "norm_rel_ebd": "layer_norm",
    "type_vocab_size": 0,
}
_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}


def write_deberta(folder: Path, texts: Iterable[str], **sizes: Any) -> None:
    """As on the hub, its tokenizer is only a SentencePiece model. That is fitted to the texts."""
    import sentencepiece

    AutoModel.from_config(DebertaV2Config(**{**VERSION_3, **_BASE, **sizes})).save_pretrained(folder)
    specials = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    with (folder / "spm.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=file,
            hard_vocab_limit=False,
            minloglevel=2,
            **{f"{name}_id": number for number, name in enumerate(specials)},
            **{f"{name}_piece": piece for name, piece in specials.items()},
        )
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False, "vocab_type": "spm"}))


if __name__ == "__main__":
    write_deberta(Path(sys.argv[1]), pd.read_csv(sys.argv[2])["text"])
