"""Prove this machine: `clstune check`."""

import argparse

from cls_core.runtime.cli import command_parser, run_command


def _main(arguments: argparse.Namespace) -> None:
    import transformers

    from cls_core.checking.machine import check_machine

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for line in check_machine(arguments.device, arguments.precision):
        print(line, flush=True)


if __name__ == "__main__":
    parser = command_parser(
        "cls_core.check",
        "Run every default path on random encoders, against the CPU's results, and time a training.",
        "",
        "--device cuda:1",
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16", "fp16"])
    run_command(parser, _main)
