"""Prints the tables of docs/performance.md."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import compare, deployment, folders, jobs
from twopfl_flwr.config.compose import compose
from twopfl_flwr.data.sources import server_data

PARTS = ["peers", "job", "scale", "answers", "folders", "memory", "deployment"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--root", default="~/.cache/twopfl", help="where MNIST and Fashion-MNIST are")
parser.add_argument(
    "--only", nargs="+", choices=[*PARTS, "drill"], default=PARTS, help="drill needs root"
)
parser.add_argument("--job", default="mnist", help="the data set of the whole job")
parser.add_argument("--models", nargs="+", choices=compare.STEPS, default=list(compare.STEPS))
parser.add_argument("--without", nargs="+", choices=compare.SYSTEMS[1:], default=[], help="peers")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--gpu", action="store_true")
arguments = parser.parse_args()
root = Path(arguments.root).expanduser().resolve()

with tempfile.TemporaryDirectory() as scratch:
    if "peers" in arguments.only:
        settings = compose(["dataset=fashion-mnist", f"dataset.root={root}"])
        dataset = server_data(settings.dataset, search=False)
        compare.compare(dataset, Path(scratch), arguments)
    if "job" in arguments.only and arguments.gpu:
        jobs.on_gpu(arguments.job, root, arguments.repeats)
    elif "job" in arguments.only:
        jobs.breakdown(arguments.job, root)
    if "scale" in arguments.only:
        jobs.scale(root, Path(scratch), arguments.gpu)
    if "answers" in arguments.only:
        jobs.answers(arguments.repeats)
    if "folders" in arguments.only:
        folders.compare(Path(scratch), arguments.repeats)
    if "memory" in arguments.only:
        jobs.memory(Path(scratch))
    if "deployment" in arguments.only:
        deployment.overhead(Path(scratch))
    if "drill" in arguments.only:
        deployment.drill(root, Path(scratch))
