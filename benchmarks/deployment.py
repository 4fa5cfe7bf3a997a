"""A deployment's overhead beside stock Flower's, and a drill of its failures."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.federation import TWOPFL, Hosts, hosts, namespaces
from benchmarks.harness import print_table, spread
from benchmarks.offline import BIN, ROOT
from twopfl_flwr.config.compose import compose
from twopfl_flwr.data.partition import partition
from twopfl_flwr.data.sources import server_data
from twopfl_flwr.host import free_port

SITES, ROUNDS = ("a", "b", "c"), 5
DECLARED = ["dataset=sites", "dataset.classes=[0,1,2,3,4,5,6,7,8,9]", "dataset.size=28"]


def overhead(scratch: Path) -> None:
    """Three sites take one step of the small CNN a round, so a round is all but pure overhead."""
    rng, data = np.random.default_rng(0), scratch / "site.npz"
    np.savez(
        data,
        train_images=rng.integers(256, size=(640, 28, 28), dtype="u1"),
        train_labels=np.arange(640) % 10,
    )
    times = {}
    for name, system in (("twopfl", _ours), ("Flower's FedAvg", _stock)):
        (folder := scratch / system.__name__).mkdir()
        with hosts(folder) as here:
            here.run(
                TWOPFL,
                "deploy",
                "init",
                "federation",
                "--address",
                f"localhost:{free_port()}",
                "--sites",
                *SITES,
            )
            times[name] = system(here, data)[1:]
    rows = [
        [name, spread(seconds, ".1f"), f"{np.median(seconds) / np.median(times['twopfl']):.1f}×"]
        for name, seconds in times.items()
    ]
    print_table(["System", "Seconds a round", "twopfl's lead"], rows)


def _ours(here: Hosts, data: Path) -> list[float]:
    here.start("server", TWOPFL, "deploy", "server", "federation")
    for name in SITES:
        here.start(
            name,
            TWOPFL,
            "deploy",
            "site",
            f"federation/invitations/{name}",
            "--data",
            data,
            "--threads",
            1,
        )
    here.await_line("server", "Serving on")
    job = f"engine=deployment model=small rounds=[{ROUNDS},0,0] out=run"
    job += " recipe.min_steps=1 recipe.max_steps=1"
    _check(here.run(TWOPFL, "run", *DECLARED, *job.split()))
    return [record["seconds"] for record in _rounds(here.folder / "run")]


def _stock(here: Hosts, data: Path) -> list[float]:
    """Flower's own programs with their defaults, TLS and node authentication, and no proxy."""
    app, address, files = (
        here.folder / "app",
        f"127.0.0.1:{free_port()}",
        here.folder / "federation",
    )
    shutil.copytree(ROOT / "benchmarks/peers", app, ignore=shutil.ignore_patterns("with_*", "__*"))
    (app / "pyproject.toml").write_text(
        (app / "pyproject.toml").read_text().replace("with_flower", "deployed_fedavg")
    )
    job = {"rounds": ROUNDS, "device": "cpu", "model": "small", "tweaked": False}
    here.environment |= {
        "BENCHMARK_JOB": json.dumps(job),
        "FLWR_HOME": str(here.folder),
        "OMP_NUM_THREADS": "1",
    }
    (here.folder / "config.toml").write_text(
        f"[superlink.stock]\naddress = '{address}'\nroot-certificates = '{files}/ca.crt'\n"
    )
    tls = [
        "--ssl-ca-certfile",
        files / "ca.crt",
        "--ssl-certfile",
        files / "server.crt",
        "--ssl-keyfile",
        files / "server.key",
    ]
    here.start(
        "server",
        BIN / "flower-superlink",
        "--port",
        address.split(":")[1],
        *tls,
        "--enable-supernode-auth",
    )
    here.await_line("server", "Uvicorn running")
    for name in SITES:
        _check(
            here.run(BIN / "flwr", "supernode", "register", files / f"sites/{name}.pub", "stock")
        )
        here.start(
            name,
            *(BIN / "flower-supernode", "--superlink", address, "--port", free_port()),
            *("--root-certificates", files / "ca.crt", "--node-config", f"data='{data}'"),
            *("--auth-supernode-private-key", files / f"invitations/{name}/site.key"),
        )
    log = _check(here.run(BIN / "flwr", "run", app, "stock", "--stream"))
    if log.count("Received 3 results and 0 failures") != 2 * ROUNDS:
        raise SystemExit(log)
    return np.diff([float(time) for time in re.findall(r"ROUND (\d+\.\d+)", log)]).tolist()


def drill(root: Path, scratch: Path) -> None:
    """MNIST as PNG files, at a site of each type. A site is killed, and later the server."""
    _deal_mnist(root, data := scratch / "data")
    job = [*DECLARED, "rounds=[10,11,5]", "dataset.warp=0.15", f"dataset.test={data}/test"]
    with namespaces(["server", *SITES]) as spaces, hosts(scratch) as here:

        def start(name: str, host: str, *words: object):
            # Each sees an empty folder in place of the others' files.
            others = [
                p for p in (*data.iterdir(), *(scratch / n for n in spaces)) if p.name != host
            ]
            hidden = [p for p in others if (host, p.name) != ("server", "test")]
            script = "".join(f"mount -t tmpfs none {shlex.quote(str(p))} && " for p in hidden)
            inside = [*spaces[host][0], "sh", "-c", f'{script}exec "$@"', "sh"]
            return here.start(name, TWOPFL, *words, inside=inside)

        def start_site(name: str) -> None:
            start(name, name, "deploy", "site", name, "--data", data / name, "--threads", 1)

        def start_server() -> None:
            start("server", "server", "deploy", "server", "server")
            here.await_line("server", "Serving on")

        _check(
            here.run(
                TWOPFL,
                "deploy",
                "init",
                "server",
                "--address",
                spaces["server"][1],
                "--sites",
                *SITES,
            )
        )
        for name in SITES:
            shutil.move(scratch / "server/invitations" / name, scratch)
        start_server()
        for name in SITES:
            start_site(name)
        first = start(
            "first", "server", "run", *job, "engine=deployment", "deployment=server", "out=deployed"
        )
        here.await_line("first", "round 12/26", 1800)
        here.kill("c")
        start_site("c")
        here.await_line("first", "round 19/26", 1800)
        here.kill("server")
        first.wait()
        start_server()
        start("second", "server", "run", "out=deployed", "resume=true").wait()
        print(here.log("first"), here.log("second"), sep="\n")
        _check(here.run(TWOPFL, "run", *job, f"dataset.root={data}", "out=simulated"))
    rows = []
    for name in ("deployed", "simulated"):
        result = json.loads((scratch / name / "result.json").read_text())
        short = [record["round"] for record in _rounds(scratch / name) if record["missing"]]
        rows.append([name, f"{100 * result['accuracy']:.2f}", f"{result['seconds']:.0f}", short])
    print_table(["Job", "Test accuracy %", "Seconds", "Rounds with a site missing"], rows)


def _deal_mnist(root: Path, data: Path) -> None:
    settings = compose(["dataset=mnist", f"dataset.root={root}", "protocol.clients=3"])
    mnist = server_data(settings.dataset, False)

    def write(folder: Path, part, labelled: bool) -> None:
        for name, pixels, label in zip(
            part.images.names(), part.images.pixels(), part.labels, strict=True
        ):
            path = folder / (str(label) if labelled else "unlabelled") / f"{name}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[..., 0]).save(path, compress_level=1)

    write(data / "test", mnist.test, True)
    for name, share in zip(SITES, partition(mnist.train.labels, settings.protocol, 0), strict=True):
        write(data / name, mnist.train[share.labelled], True)
        write(data / name, mnist.train[share.unlabelled], False)


def _rounds(folder: Path) -> list[dict]:
    return list(map(json.loads, (folder / "rounds.jsonl").read_text().splitlines()))


def _check(process) -> str:
    if process.returncode:
        raise SystemExit(process.stdout)
    return process.stdout
