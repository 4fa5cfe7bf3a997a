"""Trainers that outlive a message, lent to whichever client is next."""

import itertools
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from queue import SimpleQueue

import numpy as np
import torch

from twopfl_flwr.config.schema import Optimiser
from twopfl_flwr.data.images import Images
from twopfl_flwr.learning import turns
from twopfl_flwr.learning.models import ModelSpec
from twopfl_flwr.learning.network import Network
from twopfl_flwr.learning.trainer import Trainer

log = logging.getLogger(__name__)
# What a worker needs beyond its model: augmented batches, pseudo-labels, and library handles.
_ALLOWANCE = 2**29
_USABLE_SHARE = 0.9
_Worker = tuple[Trainer, torch.cuda.Stream | None]


class TrainerPool:
    """One trainer per worker, spread over the devices, each on a CUDA stream of its own.

    A GPU gets no more of them than fit in its free memory.
    """

    def __init__(
        self,
        spec: ModelSpec,
        optimiser: Optimiser,
        batch_size: int,
        devices: tuple[torch.device, ...],
        workers: int,
    ) -> None:
        self._spec, self._optimiser, self._batch_size = spec, optimiser, batch_size
        # All are made now, because work on other threads can spoil a graph's capture.
        self._capturing = devices[0].type == "cuda"
        if self._capturing:
            by_gpu = [
                self._fill(device, len(range(index, workers, len(devices))))
                for index, device in enumerate(devices[:workers])
            ]
            # cuBLAS keeps a workspace for every pair of a thread and a stream that have met.
            # So each trainer has a queue to itself, and each thread keeps to one queue.
            groups = [[one] for row in itertools.zip_longest(*by_gpu) for one in row if one]
        else:
            groups = [[self._make(devices[0]) for _ in range(workers)]]
        self.size = sum(map(len, groups))
        self._queues = itertools.cycle([_queue_of(group) for group in groups])
        self._thread = threading.local()

    @contextmanager
    def lend(self, in_turn: bool = False) -> Iterator[Trainer]:
        """On a GPU, borrowers `in_turn` run one at a time, so must not wait for each other."""
        if not hasattr(self._thread, "queue"):
            self._thread.queue = next(self._queues)
        trainer, stream = self._thread.queue.get()
        try:
            with turns.turn() if stream and in_turn else nullcontext(), _on(stream):
                yield trainer
        finally:
            self._thread.queue.put((trainer, stream))

    def _make(self, device: torch.device) -> _Worker:
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        with _on(stream):
            trainer = Trainer(Network(self._spec, device), self._optimiser, self._batch_size)
            self._capturing = self._capturing and trainer.capture()
        return trainer, stream

    def _fill(self, gpu: torch.device, wanted: int) -> list[_Worker]:
        """The first worker shows how much memory each takes."""
        if wanted == 1:
            return [self._make(gpu)]
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved(gpu)
        trainer, stream = first = self._make(gpu)
        with _on(stream):
            self._rehearse(trainer)
        each = torch.cuda.memory_reserved(gpu) - before + _ALLOWANCE
        free, _ = torch.cuda.mem_get_info(gpu)
        # One share is left for the server, which scores on the same GPU.
        more = max(0, int((_USABLE_SHARE * free - _ALLOWANCE) // each) - 1)
        if more < wanted - 1:
            log.info("%s has memory to train %d of the clients at a time", gpu, 1 + more)
        return [first, *(self._make(gpu) for _ in range(min(more, wanted - 1)))]

    def _rehearse(self, trainer: Trainer) -> None:
        """A step and a full batch of inference. The allocator keeps what they took."""
        trainer.trial(0)
        spec, network = self._spec, trainer.network
        count = self._batch_size if spec.features else network.inference_batch
        network.infer(Images.of(np.zeros((count, *spec.input_shape), np.uint8)))


def _queue_of(workers: list[_Worker]) -> SimpleQueue[_Worker]:
    queue: SimpleQueue[_Worker] = SimpleQueue()
    for worker in workers:
        queue.put(worker)
    return queue


@contextmanager
def _on(stream: torch.cuda.Stream | None) -> Iterator[None]:
    if stream is None:
        yield
    else:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield
