"""A client as a method sees it during one round."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from twopfl_flwr.data.images import UNLABELLED, Integers
from twopfl_flwr.data.local import Oracle, Site
from twopfl_flwr.errors import MethodError
from twopfl_flwr.evaluation import scoring
from twopfl_flwr.learning.augment import Augmentation
from twopfl_flwr.learning.batches import batches
from twopfl_flwr.learning.devices import pixel_budget
from twopfl_flwr.learning.network import Network, to_tensor
from twopfl_flwr.learning.trainer import Batch, Loss, Trainer, cross_entropy
from twopfl_flwr.messages import Task, Weights
from twopfl_flwr.seeding import generator
from twopfl_flwr.statistics import Floats, Statistics
from twopfl_flwr.stopwatch import Stopwatch

_WARM_UP_STEPS = 20


class Client:
    """`images` are what it may train on: first one for each of `labels`, then `unlabelled`."""

    def __init__(
        self,
        task: Task,
        site: Site,
        trainer: Trainer,
        weights: Weights,
        memory: dict[str, NDArray[Any]],
        oracle: Oracle | None,
    ) -> None:
        self._task, self._trainer, self._weights, self._oracle = task, trainer, weights, oracle
        self.name, self.round, self.plan = site.name, task.round, task.plan
        self.network = trainer.network  # It holds the global model, until `fit` trains it.
        self.memory = memory  # Arrays that stay at the site, from round to round.
        self.rng = self.generator("training")
        self.clock = Stopwatch()
        self.statistics: Statistics = {}  # Those common to all methods, which it counts itself.

        self._usable = site.usable(task.settings.recipe.hold_out, task.round.hold_out)
        counts = np.bincount(site.labels, minlength=site.classes)
        self.labels_by_class: list[int] = counts.tolist()  # With the held-out ones.
        self.held_out = site.held_out(task.settings.recipe.hold_out)
        self.images = site.images[self._usable]
        self.labels = site.labels[self._usable[self._usable < len(site.labels)]]
        self.unlabelled = self.images[len(self.labels) :]

    def generator(self, purpose: str) -> np.random.Generator:
        return generator(self._task.settings.seed, purpose, self.name, self.round.number)

    def is_asked_for(self, statistic: str) -> bool:
        return statistic in self._task.statistics

    @cached_property
    def held_out_probabilities(self) -> Floats:
        with self._global_model():
            return scoring.predict(self.network, self.held_out)

    @cached_property
    def outputs(self) -> tuple[Tensor, Tensor]:
        """The global model's logits and features for `unlabelled`."""
        if not len(self.unlabelled):
            nothing = self.network.flat.new_empty(0, self._task.federation.classes)
            return nothing, nothing
        with self._global_model(), self._trainer.precision():
            return self.network.infer(self.unlabelled)

    @cached_property
    def teacher(self) -> Network:
        """A copy of the global model that `fit` does not train."""
        self._trainer.teacher.load(self._weights)
        return self._trainer.teacher

    def infer(self, network: Network, images: Tensor) -> Tensor:
        """Class probabilities, without a gradient."""
        with self._trainer.precision():
            return network.infer(images)[0].softmax(1)

    def view(self, positions: Integers, strength: ArrayLike = 0) -> Tensor:
        """These of `images`, augmented: weakly at a `strength` of 0, and strongly at 1."""
        settings, chosen = self._task.settings, self.images[positions]
        if settings.model.frozen:
            return to_tensor(chosen.with_random_views(self.rng), self.network.device)
        images = to_tensor(chosen, self.network.device)
        if not settings.recipe.augment:
            return images
        dataset = settings.dataset
        augmentation = Augmentation(dataset.mirrored, dataset.shift, dataset.warp)
        return augmentation(images, np.full(len(positions), strength, float), self.rng)

    def batches(
        self, order: Integers, size: int, prepare: Callable[[Integers], Batch]
    ) -> Iterator[Batch]:
        """`prepare` turns some of `order` into tensors that have a row for each."""
        height, width, channels = self.images.shape
        pixels = channels if self._task.settings.model.frozen else height * width
        at_once = 2 * pixel_budget(self.network.device) // pixels
        return batches(order, size, at_once, prepare)

    def steps(self, images: int) -> int:
        """How many to take this round, if it has this many images to train on."""
        return self._task.steps or self._task.settings.recipe.steps_for(images)

    def fit(
        self,
        batches: Iterable[Batch],
        steps: int,
        weight: float,
        loss: Loss = cross_entropy,
        rate: float = 1,
    ) -> None:
        """Train on `steps` batches, at `rate` times the round's learning rate.

        The update has `weight` in the average. A client that does not call this sends none.
        """
        rates = rate * np.linspace(*self.round.learning_rates, steps, endpoint=False)
        if self.round.number == 1:
            rates *= np.minimum(1, np.arange(1, steps + 1) / _WARM_UP_STEPS)
        seed = int(self.generator("dropout").integers(2**62))
        with self.clock.timing("training"):
            self._trainer.fit(_exactly(steps, batches), rates.tolist(), loss, seed)
        self.statistics["weight"] = np.array(weight, float)
        self._add("images_trained", np.array(steps * self._task.settings.recipe.batch_size, float))

    def fine_tuned_logits(self, batches: Iterable[Batch], steps: int, rate: float) -> Tensor:
        """For `unlabelled`, after a few steps from the global model, which are then undone."""
        before, rates = self.network.weights(), np.linspace(rate, 0, steps, endpoint=False)
        self.network.load(self._weights)
        self._trainer.fit(batches, rates.tolist(), seed=int(self.rng.integers(2**62)))
        with self._trainer.precision():
            logits, _ = self.network.infer(self.unlabelled)
        self.network.load(before)
        return logits

    def report_pseudo_labels(self, labels: Tensor, positions: Integers | None = None) -> None:
        """For the run's report: -1 or a class for each of `unlabelled`, or for these `images`."""
        self._add("pseudo_labels", self.count_pseudo_labels(labels, positions))

    def count_pseudo_labels(self, labels: Tensor, positions: Integers | None = None) -> Floats:
        """How many are rejected; accepted and not checked; wrong; and right."""
        guesses = labels.cpu().numpy()
        where = self._usable[len(self.labels) :] if positions is None else self._usable[positions]
        accepted = guesses != UNLABELLED
        rejected, count = (~accepted).sum(), accepted.sum()
        if not self._oracle:
            return np.array([rejected, count, 0, 0], float)
        right = self._oracle(where[accepted], guesses[accepted])
        return np.array([rejected, 0, count - right, right], float)

    @contextmanager
    def _global_model(self) -> Iterator[None]:
        """Within it, `network` holds the global model, even after `fit`."""
        if "weight" not in self.statistics:
            yield
            return
        trained = self.network.weights()
        self.network.load(self._weights)
        yield
        self.network.load(trained)

    def _add(self, name: str, counts: Floats) -> None:
        self.statistics[name] = self.statistics.get(name, 0) + counts


def _exactly(steps: int, batches: Iterable[Batch]) -> Iterator[Batch]:
    count = 0
    for count, batch in enumerate(batches, 1):
        if count > steps:
            break
        yield batch
    if count != steps:
        raise MethodError(f"The method must give `fit` one batch for each of its {steps} steps.")
