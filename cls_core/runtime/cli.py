"""What every command shares: exit codes, signals, and where output goes."""

from __future__ import annotations

import argparse
import io
import os
import shlex
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

from cls_core.runtime.allocator import tune_memory
from cls_core.runtime.errors import InputError, WorkFailed, printable

if TYPE_CHECKING:
    from rich.console import Console


class Terminated(KeyboardInterrupt):
    """SIGTERM, handled like Ctrl-C."""


def interruption(signal_number: int) -> KeyboardInterrupt:
    return Terminated() if signal_number == signal.SIGTERM else KeyboardInterrupt()


def say(message: str) -> None:
    """Progress and notes go to standard error, which leaves standard output to the results."""
    print(printable(message), file=sys.stderr, flush=True)


def progress_console() -> Console:
    """In a notebook too it prints plain lines, which are kept with the cell and need no widget."""
    from rich.console import Console

    in_notebook = "ipykernel" in sys.modules
    forced = {"force_jupyter": False, "force_terminal": False} if in_notebook else {}
    return Console(stderr=True, markup=False, highlight=False, soft_wrap=True, **forced)  # type: ignore[arg-type]


def command_parser(module: str, description: str, *examples: str) -> argparse.ArgumentParser:
    """It spells the command as the user did: `clstune NAME`, or `python -m` with the module."""
    name = sys.argv[0] if sys.argv[0].startswith("clstune ") else f"python -m {module}"
    epilog = "\n".join(["examples:", *(f"  {name} {example}".rstrip() for example in examples)])
    return argparse.ArgumentParser(
        name, None, description, epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def add_set_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change one setting, such as train.epochs=3; may be repeated; `clstune keys` lists them",
    )


def add_decision_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--min-precision", type=float, metavar="P", help="accept only the rows that keep this precision, such as 0.95"
    )
    parser.add_argument(
        "--min-recall", action="append", metavar="CLASS=R", help="find at least this share of a class, as in abuse=0.9"
    )


def add_inference_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    parser.add_argument(
        "--precision",
        default="auto",
        choices=["auto", "fp32", "bf16", "fp16"],
        help="auto: the precision of training where this machine has it natively, else fp32",
    )
    parser.add_argument("--text-column", action="append", metavar="NAME", help="give it twice for pairs")
    parser.add_argument("--encoding", help="the file's encoding, if it is not detected rightly")


def run_command(parser: argparse.ArgumentParser, work: Callable[[argparse.Namespace], None]) -> NoReturn:
    def interrupt(signal_number: int, _frame: FrameType | None) -> None:
        raise interruption(signal_number)

    arguments = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label need not fit the terminal's encoding
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    tune_memory()
    try:
        work(arguments)
        sys.stdout.flush()
    except InputError as error:
        say(f"error: {error.for_command()}")
        sys.exit(2)
    except BrokenPipeError:
        # The reader (`| head`) has left before the end. Exit as other programs do, and keep the last flush quiet.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(141)
    except (WorkFailed, OSError) as error:
        say(f"failed: {error}")
        sys.exit(1)
    except KeyboardInterrupt as stop:
        say(f"\nInterrupted. To continue:\n  {parser.prog} {shlex.join(sys.argv[1:])}")
        sys.exit(143 if isinstance(stop, Terminated) else 130)
    sys.exit(0)
