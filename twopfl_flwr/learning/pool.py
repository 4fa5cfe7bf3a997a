"""Trainers that outlive a message, lent to whichever client is next."""

from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue

import torch

from twopfl_flwr.config.schema import Optimiser
from twopfl_flwr.learning.models import Blueprint
from twopfl_flwr.learning.network import Network
from twopfl_flwr.learning.trainer import Trainer


class TrainerPool:
    """One trainer per worker, spread over the devices, each on a CUDA stream of its own."""

    def __init__(
        self,
        blueprint: Blueprint,
        optimiser: Optimiser,
        batch_size: int,
        devices: tuple[torch.device, ...],
        workers: int,
    ) -> None:
        self._idle: SimpleQueue[tuple[Trainer, torch.cuda.Stream | None]] = SimpleQueue()
        # All are made now, because work on other threads can spoil a graph's capture.
        capturing = devices[0].type == "cuda"
        for worker in range(workers):
            device = devices[worker % len(devices)]
            stream = torch.cuda.Stream(device) if device.type == "cuda" else None
            with _on(stream):
                trainer = Trainer(Network(blueprint, device), optimiser, batch_size)
                capturing = capturing and trainer.capture()
            self._idle.put((trainer, stream))

    @contextmanager
    def lend(self) -> Iterator[Trainer]:
        trainer, stream = self._idle.get()
        try:
            with _on(stream):
                yield trainer
        finally:
            self._idle.put((trainer, stream))


@contextmanager
def _on(stream: torch.cuda.Stream | None) -> Iterator[None]:
    if stream is None:
        yield
    else:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield
