"""The global generators that a model's own code draws from. All threads share them."""

import pickle
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

_lock = threading.RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed PyTorch's CPU generator, NumPy's and Python's, and restore them on exit."""
    with _lock, torch.random.fork_rng(devices=[]):
        python, numpy = random.getstate(), np.random.get_state()
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def draws(work: Callable[[], object]) -> bool:
    """Whether `work` draws from one of those generators."""
    with seeded(0):
        before = _states()
        work()
        return _states() != before


def _states() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))
