"""The commands that work on a user's images and models."""

from argparse import Namespace

from twopfl_flwr.cli.arguments import AddParser, device, path, positive
from twopfl_flwr.errors import TwopflError


def add_commands(add: AddParser) -> None:
    check = add("check", help="show what a site's data holds, and what is wrong with it")
    check.add_argument("data", type=path, metavar="PATH", help="a folder of images, or an .npz")
    check.add_argument("--size", type=positive, help="decode at the size that training will use")
    check.add_argument("--classes", nargs="+", metavar="NAME", help="the declared classes")
    check.set_defaults(command=_check)

    run_help = "a run's folder, or its model.safetensors"
    predict = add("predict", help="label images with a trained model")
    predict.add_argument("run", type=path, metavar="RUN", help=run_help)
    predict.add_argument("data", type=path, metavar="PATH", help="a folder, an image or an .npz")
    predict.add_argument("--out", type=path, required=True, metavar="FILE.csv")
    predict.add_argument("--device", type=device, default="auto", help="auto, cpu, cuda or cuda:N")
    predict.set_defaults(command=_predict)

    export = add("export", help="save a trained model as ONNX")
    export.add_argument("run", type=path, metavar="RUN", help=run_help)
    export.add_argument("--out", type=path, required=True, metavar="FILE.onnx")
    export.set_defaults(command=_export)


def _predict(arguments: Namespace) -> None:
    from twopfl_flwr.data.predictions import check_replaceable
    from twopfl_flwr.use.model import Model

    check_replaceable(arguments.out)
    predictions = Model.load(arguments.run, arguments.device).predict_files(arguments.data)
    predictions.save(arguments.out)
    print(f"Labelled {len(predictions.files):,} images: {arguments.out}", flush=True)
    if predictions.problems:
        raise TwopflError("\n  ".join(["These were not labelled:", *predictions.problems]))


def _export(arguments: Namespace) -> None:
    from twopfl_flwr.use.model import Model

    Model.load(arguments.run, "cpu").export(arguments.out)
    print(f"Saved {arguments.out}")


def _check(arguments: Namespace) -> None:
    from twopfl_flwr.data.check import describe, examine

    findings = examine(arguments.data, arguments.size, arguments.classes)
    print(*describe(findings), sep="\n", flush=True)
    if count := len(findings.problems):
        raise TwopflError(f"{count:,} {'problem' if count == 1 else 'problems'} would stop a run.")
    print("No problems.")
