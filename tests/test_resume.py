import errno
import os
import signal
import subprocess

import pytest
import safetensors.numpy

from benchmarks.federation import TWOPFL, hosts, wait_until
from tests.conftest import BRIEF, Finished
from tests.folders import three_sites
from twopfl_flwr.config.compose import compose
from twopfl_flwr.engine.launch import launch
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.methods.parts import back_off
from twopfl_flwr.run.folder import RunFolder, with_absolute_paths

SMALL = ["protocol.clients=3", "recipe.min_steps=3", "recipe.max_steps=3"]


def resume(folder, *words):
    return Finished(launch(compose([f"out={folder}", "resume=true", *words])))


def assert_same(broken, whole):
    def timeless(job):
        result = job.result.model_dump(exclude={"seconds", "timing"})
        return (
            job.model,
            [record | {"seconds": 0, "cpu_seconds": 0} for record in job.rounds],
            result,
        )

    assert timeless(broken) == timeless(whole)


@pytest.mark.parametrize("kind", ["backing off", "patience", "sites", "rscfed", "cbafed"])
def test_a_full_disk_loses_nothing(run, tmp_path, monkeypatch, kind):
    words = {
        "backing off": lambda: [*SMALL, "rounds=[2,5,1]"],
        "rscfed": lambda: [*SMALL, "method=rscfed"],
        "cbafed": lambda: [*SMALL, "method=cbafed", "+method.arguments.skip=2"],
        "patience": lambda: [*SMALL, "rounds=[5,3,1]", "patience=1", "recipe.learning_rate=1e-9"],
        "sites": lambda: ["dataset=sites", f"dataset.root={three_sites(tmp_path / 'data')}"],
    }[kind]()
    monkeypatch.setattr(back_off, "shows_harm", lambda *_: kind == "backing off")
    whole = run(*words)
    if kind == "backing off":
        assert [record["threshold"] for record in whole.rounds[-2:]] == [None, None]
    assert (len(whole.rounds) < 9) or kind != "patience"

    # Each attempt may write once more than the last, so that each kind of write gets to fail.
    allowed, failures = 0, 0

    def fsync(_):
        nonlocal allowed
        if (allowed := allowed - 1) < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    while not (tmp_path / "broken/result.json").exists():
        allowed = 4 + failures
        try:
            resume(tmp_path / "broken", *BRIEF, *words)
        except TwopflError as error:
            failures += 1
            message = str(error)
    assert failures > 3
    assert "No space left" in message
    assert_same(Finished(tmp_path / "broken"), whole)
    assert not list(tmp_path.rglob("*.part"))


@pytest.mark.parametrize(
    ("engine", "sign"),
    [("local", signal.SIGINT), ("local", signal.SIGKILL), ("simulation", signal.SIGKILL)],
)
def test_a_killed_command_resumes_to_the_same_model(run, tmp_path, engine, sign):
    words = ["protocol.clients=3", "rounds=[4,6,6]"]
    with hosts(tmp_path) as here:
        job = here.start("job", TWOPFL, "run", *BRIEF, *words, f"engine={engine}", "out=broken")
        wait_until(lambda: job.poll() or (tmp_path / "broken/checkpoint.safetensors").exists())
        if sign == signal.SIGKILL:
            here.kill("job")
        else:
            job.send_signal(sign)
            assert job.wait(60) == 130
            assert "resume=true" in here.log("job")
        assert not (tmp_path / "broken/result.json").exists()
        with (tmp_path / "broken/rounds.jsonl").open("a") as rounds:
            rounds.write('{"round": ')
        resumed = here.run(TWOPFL, "run", "out=broken", "resume=true")
    assert resumed.returncode == 0, resumed.stdout
    assert_same(Finished(tmp_path / "broken"), run(*words))


def test_a_failed_simulation_exits_with_one_message(tmp_path):
    with hosts(tmp_path) as here:
        failed = here.run(TWOPFL, "run", "engine=simulation", "class_shares=[1,2]")
    assert failed.returncode == 1
    assert "Traceback" not in failed.stdout
    assert failed.stdout.splitlines()[-1].startswith("Error: class_shares has 2 numbers")


def test_only_settings_that_leave_training_alone_may_change(run):
    job = run(*SMALL, "rounds=[1,0,0]", "seed=3")
    model = job.model
    for word, name in (
        ("seed=4", "seed was 3 and is now 4"),
        ("recipe.mixup=0", "recipe.mixup"),
        ("model=small", "model.name"),
        ("rounds=[2,0,0]", "rounds"),
    ):
        with pytest.raises(TwopflError, match=f"Cannot resume.*{name}"):
            resume(job.folder, word)
    assert (
        resume(job.folder, "timeout=9", "quorum=2", "device=auto", "model=compact").model == model
    )


def test_changed_data_is_refused(run, npz):
    job = run(*npz(), "rounds=[1,0,0]")
    npz(count=150)
    with pytest.raises(TwopflError, match="has changed since the run began"):
        resume(job.folder)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\x80\x04pickle", "is damaged"), (safetensors.numpy.save({}, {"format": "3"}), "Upgrade")],
    ids=["damaged", "newer"],
)
def test_an_unreadable_checkpoint_is_named_and_kept(run, content, message):
    path = run(*SMALL, "rounds=[1,0,0]").folder / "checkpoint.safetensors"
    path.write_bytes(content)
    with pytest.raises(TwopflError, match=message):
        resume(path.parent)
    assert path.read_bytes() == content


def test_two_jobs_cannot_share_a_folder(tmp_path):
    settings = compose([*BRIEF, f"out={tmp_path}", "resume=true"])
    settings = with_absolute_paths(settings)
    first = RunFolder(settings)
    first.claim(settings)
    second = subprocess.run([TWOPFL, "run", f"out={tmp_path}"], capture_output=True, text=True)
    assert "A job is running" in second.stderr
    first.release()
    with pytest.raises(TwopflError, match=r"method\.name was 2pfl"):
        resume(tmp_path, "method=labels-only")
