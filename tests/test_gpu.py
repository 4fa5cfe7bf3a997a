"""What is decided about GPUs, with stand-ins for them."""

import logging
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from flwr.app import Message, RecordDict
from torch import nn

from tests.cuda import stand_in
from tests.test_learning import CPU, PLAIN, TUNED, needs_gpu, random_batches
from twopfl_flwr.config.schema import Model
from twopfl_flwr.engine.local_grid import LocalGrid
from twopfl_flwr.errors import DeviceError, TwopflError
from twopfl_flwr.gpu_check import networks, steps, suite
from twopfl_flwr.gpu_check.bench import Bench
from twopfl_flwr.learning import devices
from twopfl_flwr.learning.models import ModelSpec
from twopfl_flwr.learning.network import Network
from twopfl_flwr.learning.pool import TrainerPool
from twopfl_flwr.learning.trainer import Trainer

SHAPE = (8, 8, 1)
SMALL = ModelSpec(Model(name="small"), SHAPE, 10)
select = devices.select_devices.__wrapped__


@pytest.fixture
def said(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("twopfl_flwr"), "propagate", True)
    caplog.set_level(logging.INFO, "twopfl_flwr")
    return caplog


@pytest.fixture
def cards(monkeypatch):
    """PyTorch is built for 7.5 and 8.0. Of the other cards, only those `running` pass a trial."""

    def cards(*capabilities, running=(), driver=True):
        def ones(size, device):
            if capabilities[device.index] not in running:
                raise RuntimeError("CUDA error: no kernel image is available\nSearch for …")
            return torch.zeros(size)

        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: driver)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda d: capabilities[d.index])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda gpu: f"Card {gpu.index}")

    return cards


@pytest.mark.parametrize(
    ("gib", "workers", "processes"), [(80, None, 10), (12, None, 4), (2, None, 1), (80, 3, 3)]
)
def test_a_gpu_gets_no_more_processes_than_fit(monkeypatch, gib, workers, processes):
    card = SimpleNamespace(total_memory=gib * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: card)
    assert int(1 / devices.process_share([torch.device("cuda", 0)], workers)) == processes


def test_cards_that_pytorch_cannot_run_are_skipped(cards, said):
    cards((6, 1), (8, 9), (7, 0), (12, 0), (8, 7), running=[(12, 0)])
    assert [gpu.index for gpu in select("auto")] == [1, 3]
    assert "cannot run on cuda:0 (Card 0), of compute capability 6.1" in said.text
    with pytest.raises(DeviceError, match=r"cuda:2 cannot be used.*Card 2.*Install a build"):
        select("cuda:2")


@pytest.mark.parametrize(("driver", "fix"), [(True, "Install a build"), (False, "NVIDIA driver")])
def test_with_no_usable_card_auto_says_so_and_cuda_stops(cards, said, driver, fix):
    cards((6, 1), driver=driver)
    assert select("auto") == (CPU,)
    assert "Using only cpu" in said.text
    with pytest.raises(DeviceError, match=fix):
        select("cuda")


class Skipping(nn.Module):
    def forward(self, features):
        return features * (random.random() > 1e-9)


@pytest.mark.parametrize(
    ("layer", "captured", "warning"),
    [
        (nn.Identity, True, None),
        (networks.Dropping, True, None),
        (networks.Counting, False, "differs from its step"),
        (networks.Reading, False, "cannot be captured"),
        (Skipping, False, None),
    ],
)
def test_a_graph_is_used_only_where_it_trains_alike(monkeypatch, said, layer, captured, warning):
    spec = networks.WithLayer(SMALL.model, SHAPE, 10, layer=layer)
    with TrainerPool(spec, TUNED, 16, stand_in(monkeypatch), 1).lend() as trainer:
        plain = Trainer(Network(spec, CPU), TUNED, 16)
        for one in (trainer, plain):
            one.network.model.head[0].calls = 0
            torch.manual_seed(0)
            one.fit(random_batches(2, SHAPE), [0.1, 0.05])
    assert trainer.captured == captured
    assert torch.equal(trainer.network.flat, plain.network.flat)
    assert warning in said.text if warning else not said.text


def test_a_custom_model_is_never_captured(monkeypatch):
    spec = ModelSpec(Model(name="custom", target="tests.networks.Linear"), SHAPE, 10)
    with TrainerPool(spec, TUNED, 16, stand_in(monkeypatch), 1).lend() as trainer:
        assert (trainer.captured, trainer.replay_error) == (False, None)


@pytest.mark.parametrize(
    ("free_gib", "size"), [((80,), 6), ((24,), 3), ((5,), 1), ((80, 5), 4), ((80,) * 8, 6)]
)
def test_a_gpu_gets_the_workers_that_fit(monkeypatch, said, free_gib, size):
    gpus = stand_in(monkeypatch, free_gib, worker_gib=4)
    monkeypatch.setattr(Trainer, "capture", lambda _: False)
    monkeypatch.setattr(Network, "inference_batch", 2)
    monkeypatch.setattr(Trainer, "trial", lambda *_: [])
    assert TrainerPool(SMALL, PLAIN, 2, gpus, 6).size == size
    assert ("has memory to train" in said.text) == (size < 6)


def test_each_thread_keeps_to_one_stream(monkeypatch):
    gpus = stand_in(monkeypatch)
    monkeypatch.setattr(Trainer, "capture", lambda _: False)
    monkeypatch.setattr(Network, "inference_batch", 2)
    pool, together = TrainerPool(SMALL, PLAIN, 2, gpus, 3), threading.Barrier(4, timeout=60)

    def borrow(_):
        together.wait()
        with pool.lend() as trainer:
            return threading.current_thread(), trainer

    with ThreadPoolExecutor(4) as threads:
        pairs = set(threads.map(borrow, range(40)))
    assert len(pairs) == 4
    assert len({trainer for _, trainer in pairs}) == 3


def test_a_sweeps_jobs_share_their_threads():
    threads = set()

    def app(message, _):
        threads.add(threading.current_thread())
        return message

    for _ in range(3):
        with closing(LocalGrid(app, nodes=1, workers=1, keep_threads=True)) as grid:
            grid.send_and_receive([Message(RecordDict(), grid.get_node_ids()[0], "query")])
    assert len(threads) == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_the_gpu_check_passes(capsys, device):
    suite.run_checks(device)
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1].startswith(f"All {len(lines) - 2} checks passed")
    assert lines[-2].startswith("ok     predict")


def test_the_checks_of_graphs_pass_on_a_faithful_one(monkeypatch):
    monkeypatch.setattr(Bench, "batch_size", 4)
    bench = Bench(stand_in(monkeypatch))
    assert steps.dropout(bench) == "replay 0.00% from a plain step"
    assert "run directly" in steps.fallback(bench)


def test_the_gpu_check_fails_after_running_every_check(monkeypatch, capsys):
    monkeypatch.setattr(suite, "_checks", lambda *_: {"first": lambda: 1 / 0, "second": str})
    with pytest.raises(TwopflError, match=r"checks failed: first\."):
        suite.run_checks("cpu")
    assert "ZeroDivisionError: division by zero\nok     second" in capsys.readouterr().out


def test_the_gpu_check_fails_without_a_gpu(cards):
    cards()
    devices.select_devices.cache_clear()
    with pytest.raises(DeviceError, match="needs a GPU"):
        suite.run_checks("cuda")
