"""List the keys that `--set` takes: `clstune keys`."""

import argparse
import textwrap

from cls_core.runtime.cli import command_parser, run_command
from cls_core.runtime.errors import InputError, suggestion


def _main(arguments: argparse.Namespace) -> None:
    from cls_core.config.fields import described_keys
    from cls_core.config.schema import CONFIG_CLASSES
    from tune.study.settings import SearchSettings

    kind, word = CONFIG_CLASSES[arguments.task], arguments.word.lower()
    keys = [*described_keys(kind, "", kind.task_defaults), *described_keys(SearchSettings, "search.")]
    found = [key for key in keys if word in key[0]] or [key for key in keys if word in key[2].lower()]
    if not found:
        raise InputError(f"No key is about {word!r}.{suggestion(word, [key.partition('.')[2] for key, *_ in keys])}")
    for key, default, meaning in found:
        print(f"{key}={default}\n{textwrap.fill(meaning, 100, initial_indent='    ', subsequent_indent='    ')}")


if __name__ == "__main__":
    parser = command_parser("tune.keys", "List the keys that --set takes, with their defaults.", "", "data.", "budget")
    parser.add_argument("word", metavar="WORD", nargs="?", default="", help="only the keys that are about this")
    parser.add_argument("--task", choices=["text", "graph"], default="text")
    run_command(parser, _main)
