"""The commands that work on a user's images and models."""

from argparse import BooleanOptionalAction, Namespace

from twopfl_flwr.cli.arguments import AddParser, device, path, positive
from twopfl_flwr.errors import TwopflError


def add_commands(add: AddParser) -> None:
    check = add("check", help="show what a site's data holds, and what is wrong with it")
    check.add_argument(
        "data", type=path, metavar="PATH", help="a site's folder or .npz, or a folder of sites"
    )
    check.add_argument("--size", type=positive, help="decode at the size that training will use")
    check.add_argument("--classes", nargs="+", metavar="NAME", help="the declared classes")
    check.add_argument("--json", type=path, metavar="FILE", help="write the findings there too")
    check.add_argument(
        "--preview", type=path, metavar="DIR", help="save up to 200 images as a model sees them"
    )
    check.add_argument(
        "--sites",
        action=BooleanOptionalAction,
        help="whether PATH is a folder of sites; by default, its layout says",
    )
    check.set_defaults(command=_check)

    run_help = "a run's folder, or its model.safetensors"
    predict = add("predict", help="label images with a trained model")
    predict.add_argument("run", type=path, metavar="RUN", help=run_help)
    predict.add_argument("data", type=path, metavar="PATH", help="a folder, an image or an .npz")
    predict.add_argument("--out", type=path, required=True, metavar="FILE.csv")
    predict.set_defaults(command=_predict)

    evaluate = add("evaluate", help="score a trained model on labelled images")
    evaluate.add_argument("run", type=path, metavar="RUN", help=run_help)
    evaluate.add_argument("data", type=path, metavar="PATH", help="a labelled folder or .npz")
    evaluate.add_argument(
        "--out", type=path, metavar="FILE.json", help="write the scores there too"
    )
    evaluate.set_defaults(command=_evaluate)
    for one in (predict, evaluate):
        one.add_argument("--device", type=device, default="auto", help="auto, cpu, cuda or cuda:N")
        one.add_argument("--site", metavar="NAME", help="the site whose images these are")

    export = add("export", help="save a trained model as ONNX")
    export.add_argument("run", type=path, metavar="RUN", help=run_help)
    export.add_argument("--out", type=path, required=True, metavar="FILE.onnx")
    export.add_argument("--site", metavar="NAME", help="the site whose images it will be given")
    export.set_defaults(command=_export)


def _predict(arguments: Namespace) -> None:
    from twopfl_flwr.data.predictions import check_replaceable
    from twopfl_flwr.use.model import Model

    check_replaceable(arguments.out)
    model = Model.load(arguments.run, arguments.device)
    predictions = model.predict_files(arguments.data, arguments.site)
    predictions.save(arguments.out)
    print(f"Labelled {len(predictions.files):,} images: {arguments.out}", flush=True)
    if count := int(predictions.unfamiliar.sum()):
        print(f"{count:,} are marked unfamiliar: do not rely on their labels.", flush=True)
    if predictions.problems:
        raise TwopflError("\n  ".join(["These were not labelled:", *predictions.problems]))


def _evaluate(arguments: Namespace) -> None:
    from twopfl_flwr.outcomes import check_replaceable
    from twopfl_flwr.run.display import show_scores
    from twopfl_flwr.storage import write_whole
    from twopfl_flwr.use.model import Model

    if arguments.out:
        check_replaceable(arguments.out)
    scores = Model.load(arguments.run, arguments.device).evaluate(arguments.data, arguments.site)
    show_scores(scores, f"Accuracy {scores.summary}.", by_class=True)
    if arguments.out:
        write_whole(arguments.out, scores.serialise())
        print(f"Saved {arguments.out}")


def _export(arguments: Namespace) -> None:
    from twopfl_flwr.use.model import Model

    Model.load(arguments.run, "cpu").export(arguments.out, arguments.site)
    print(f"Saved {arguments.out}")


def _check(arguments: Namespace) -> None:
    from twopfl_flwr.data import preview
    from twopfl_flwr.data.check import Check
    from twopfl_flwr.storage import write_whole

    if arguments.json and arguments.json.suffix.lower() != ".json" and arguments.json.exists():
        raise TwopflError(f"{arguments.json} exists, and is no .json file. Choose another name.")
    if arguments.preview:
        preview.check_apart(arguments.data, arguments.preview)
    check = Check(arguments.data, arguments.size, arguments.classes, arguments.sites)
    print(*check.describe(), sep="\n", flush=True)
    if arguments.json:
        write_whole(arguments.json, check.as_json())
    if arguments.preview:
        count = preview.write_previews(arguments.data, check.datasets, arguments.preview)
        print(f"Saved {count:,} images in {arguments.preview}", flush=True)
    if count := len(check.all_problems):
        raise TwopflError(f"{count:,} {'problem' if count == 1 else 'problems'} would stop a run.")
    print("No problems.")
