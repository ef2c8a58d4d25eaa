"""The `clstune` command. It runs the module of the command that is named, just as `python -m` would."""

import argparse
import runpy
import sys

from cls_core import __version__

# Each with its package, and what it is for.
COMMANDS = {
    "search": ("tune", "find the best model for some labelled text"),
    "results": ("tune", "show a study, or set several side by side"),
    "retrain": ("tune", "train a study's winner again"),
    "clean": ("tune", "remove studies, with their MLflow models and kept rows"),
    "keys": ("tune", "list the keys that --set takes"),
    "train": ("cls_core", "train one model, without a search"),
    "predict": ("cls_core", "label a file or a text"),
    "evaluate": ("cls_core", "score a model, also by slices or against another"),
    "audit": ("cls_core", "find the labels that are likely wrong"),
    "suggest": ("cls_core", "pick the rows that are most worth labelling"),
    "monitor": ("cls_core", "check whether new traffic looks like the held-out rows"),
    "distill": ("cls_core", "train a small model on a larger one's predictions"),
    "export": ("cls_core", "write a model for ONNX Runtime or sentence-transformers"),
    "check": ("cls_core", "check that this machine runs every path, and how fast"),
}
_EXAMPLES = """examples:
  clstune search --space bert_cls.yaml --data tickets.csv
  clstune predict mlruns/studies/bert_cls-tickets/model --text "Where is my parcel?"
  clstune predict --help"""


def main() -> None:
    commands = "\n".join(f"  {name:10}{purpose}" for name, (_, purpose) in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "clstune",
        "clstune [--version] COMMAND ...",
        f"Hyperparameter tuning for BERT classifiers.\n\ncommands:\n{commands}",
        _EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"clstune {__version__}")
    parser.add_argument("command", metavar="COMMAND", choices=COMMANDS, help=argparse.SUPPRESS)
    name = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    sys.argv = [f"clstune {name}", *sys.argv[2:]]
    runpy.run_module(f"{COMMANDS[name][0]}.{name}", run_name="__main__")
