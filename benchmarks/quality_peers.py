"""One peer on one data set: `python quality_peers.py PEER FOLDER SECONDS`. Prints its test accuracy.

It runs in the peer's own environment, so it imports nothing of ours.
"""

import sys
import time
from pathlib import Path
from typing import Any

import pandas as pd

# The best of the candidates that both peers can use as it is, since neither adds E5's prefix.
_ENCODER = "sentence-transformers/all-mpnet-base-v2"
_TIMED_STEPS = 3


def setfit(train: pd.DataFrame, texts: list[str], seconds: float) -> Any:
    """As many contrastive steps as fit the time, in bf16 where that is native."""
    import torch
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    def fitted(steps: int) -> tuple[Any, float]:
        model = SetFitModel.from_pretrained(_ENCODER)
        arguments = TrainingArguments(batch_size=16, max_steps=steps, report_to="none", save_strategy="no")
        trainer = Trainer(model=model, args=arguments, train_dataset=Dataset.from_pandas(train))
        trainer.st_trainer.args.bf16 = torch.cpu._is_avx512_bf16_supported()
        started = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=trainer.st_trainer.args.bf16, cache_enabled=False):
            trainer.train_embeddings(list(train["text"]), list(train["label"]), args=arguments)
        return trainer, time.perf_counter() - started

    # The timing run is not charged to it, nor are its head and its predictions.
    trainer, _ = fitted(max(1, int(seconds / (fitted(_TIMED_STEPS)[1] / _TIMED_STEPS))))
    trainer.train_classifier(list(train["text"]), list(train["label"]))
    return trainer.model.predict(texts)


def autointent(train: pd.DataFrame, texts: list[str], seconds: float) -> Any:
    """Its light preset on frozen embeddings, which ends by itself."""
    from autointent import Dataset, Pipeline
    from autointent.configs import SentenceTransformerEmbeddingConfig

    rows = [{"utterance": text, "label": label} for text, label in zip(train["text"], train["label"], strict=True)]
    pipeline = Pipeline.from_preset("classic-light")
    pipeline.set_config(SentenceTransformerEmbeddingConfig(model_name=_ENCODER, device="cpu"))
    pipeline.fit(Dataset.from_dict({"train": rows}), refit_after=True)
    return [-1 if label is None else label for label in pipeline.predict(texts)]


if __name__ == "__main__":
    peer, folder, limit = sys.argv[1:]
    frames = [pd.read_csv(Path(folder, f"{name}.csv"), dtype=str, na_filter=False) for name in ("train", "test")]
    numbers = {label: number for number, label in enumerate(sorted(set(frames[0]["label"])))}
    train_rows, test_rows = (frame.assign(label=frame["label"].map(numbers)) for frame in frames)
    predicted = {"setfit": setfit, "autointent": autointent}[peer](train_rows, list(test_rows["text"]), float(limit))
    print(sum(int(ours) == true for ours, true in zip(predicted, test_rows["label"], strict=True)) / len(test_rows))
