"""`twopfl check-gpu`."""

from argparse import Namespace

from twopfl_flwr.cli.arguments import AddParser, device


def add_commands(add: AddParser) -> None:
    check = add("check-gpu", help="check and time training and prediction on this machine's GPU")
    check.add_argument(
        "--device",
        type=device,
        default="cuda",
        help="cuda (every GPU) or cuda:N; cpu runs smaller checks, without CUDA graphs",
    )
    check.set_defaults(command=_check_gpu)


def _check_gpu(arguments: Namespace) -> None:
    from twopfl_flwr.gpu_check.suite import run_checks

    run_checks("cuda" if arguments.device == "auto" else arguments.device)
