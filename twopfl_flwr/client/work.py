"""What a client does with the global model: validate, pseudo-label, train."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from twopfl_flwr import scoring
from twopfl_flwr.client.balance import measure_balance
from twopfl_flwr.client.site import Marker, Site
from twopfl_flwr.data.holdout import exam
from twopfl_flwr.data.images import Integers, Labelled, rank_in_class
from twopfl_flwr.learning import labelling
from twopfl_flwr.learning.augment import Augmentation
from twopfl_flwr.learning.batches import Lesson, batches, draw
from twopfl_flwr.learning.network import Network
from twopfl_flwr.learning.trainer import Trainer
from twopfl_flwr.messages import (
    CONFIDENCE_BINS,
    FIT_SAMPLE,
    LARGEST_LEAD,
    Acceptance,
    Report,
    Scores,
    Task,
    Training,
    Update,
    Validation,
    Weights,
)
from twopfl_flwr.seeding import generator
from twopfl_flwr.stopwatch import Stopwatch

# Added to each class's share before its log is taken. A higher floor makes a client push harder
# against the classes that it lacks, which true labels can afford and pseudo-labels cannot. It is
# scaled by label frequency, because a class with few labels has few to push back.
_TRUE_FLOOR, _PSEUDO_FLOOR = 0.01, 0.001
_WARM_UP_STEPS = 20
# A class with fewer labels, both in number and as a share of the mean class's, is drawn so often
# that its images are soon known by heart, unless they are distorted.
_AMPLE_LABELS, _AMPLE_SHARE = 200, 1 / 3


def perform(
    task: Task, weights: Weights, site: Site, mark: Marker | None, trainer: Trainer
) -> tuple[Report, Weights | None]:
    settings, network, clock = task.settings, trainer.network, Stopwatch()
    network.load(weights)
    held_out = site.held_out(settings.recipe.hold_out)
    holding = task.hold_out or site.data.test is None
    withheld = site.with_their_groups(held_out) if holding else held_out[:0]
    true = np.setdiff1d(np.arange(len(site.labels)), withheld)
    with clock.timing("evaluation"):
        balance = None
        if task.balance:
            rng = generator(settings.seed, "balance", site.name, task.round)
            balance = measure_balance(network, site, true, task.labels_by_class, task.shift, rng)
        validation = _validate(task, site, held_out, network) if task.validate_model else None
        unseen = exam(site.data, settings.recipe.hold_out) if task.score else None
        test = _score(network, unseen, task.score == "all")
        val = _score(network, site.data.val, False) if task.closing else None
        fit = (
            _score(network, _of_every_class(site.data.train[true]), True) if task.closing else None
        )

    thresholds = task.training.thresholds if task.training else None
    probabilities = torch.empty(0, site.classes, device=network.device)
    predicted = contests = None
    with clock.timing("pseudo_labelling"):
        if len(site.unlabelled) and (thresholds or task.survey or task.contests):
            with trainer.precision():
                logits, features = network.infer(site.unlabelled)
            contests = labelling.contests(logits, LARGEST_LEAD) if task.contests else None
            if thresholds or task.survey:
                probabilities = labelling.refine(
                    logits, features, settings.recipe.labelling, task.anchor
                )
                predicted = logits.argmax(1).bincount(minlength=site.classes).tolist()
        accepted, pseudo_labels = _accept(probabilities, thresholds, mark)
        _, survey = _accept(probabilities, task.survey, mark)

    update = trained = None
    if task.training:
        with clock.timing("training"):
            accepted = np.setdiff1d(accepted, withheld - len(site.labels))
            if len(true) or len(accepted):
                lesson = _lesson(task, task.training, site, true, accepted, probabilities)
                update = _train(task, task.training, site.name, lesson, trainer)
                trained = network.weights()
    report = Report(
        update=update,
        validation=validation,
        balance=balance,
        confidence=labelling.histogram(probabilities, CONFIDENCE_BINS)
        if len(probabilities)
        else None,
        predicted=predicted,
        contests=contests,
        pseudo_labels=pseudo_labels,
        survey=survey,
        test=test,
        val=val,
        fit=fit,
        seconds=clock.seconds,
    )
    return report, trained


def _score(network: Network, data: Labelled | None, detailed: bool) -> Scores | None:
    return scoring.in_whole_numbers(scoring.score(network, data, detailed)) if data else None


def _of_every_class(data: Labelled) -> Labelled:
    return data[np.argsort(rank_in_class(data.labels), kind="stable")[:FIT_SAMPLE]]


def _validate(task: Task, site: Site, held_out: Integers, network: Network) -> Validation | None:
    if not len(held_out):
        return None
    logits, _ = network.infer(site.images[held_out])
    truth = torch.from_numpy(site.labels[held_out]).to(logits.device)
    settings = task.settings.recipe.labelling
    probabilities = logits.softmax(1)
    if settings.fit_shares:
        # Pseudo-labels draw on the site's class shares, so their stand-ins must too.
        counts = np.bincount(np.delete(site.labels, held_out), minlength=site.classes)
        probabilities = labelling.reweigh(probabilities, logits.new_tensor(counts))
    right = probabilities.argmax(1) == truth
    # The shift serves other class mixes than these labels', where it would look like harm.
    unshifted = logits - logits.new_tensor(task.shift or 0)
    return Validation(
        images=len(truth),
        correct=int((unshifted.argmax(1) == truth).sum()),
        labelled=labelling.histogram(probabilities, CONFIDENCE_BINS),
        labelled_correctly=labelling.histogram(probabilities[right], CONFIDENCE_BINS),
    )


def _accept(
    probabilities: Tensor, thresholds: list[float] | None, mark: Marker | None
) -> tuple[Integers, Acceptance | None]:
    if thresholds is None or not len(probabilities):
        return np.empty(0, np.int64), None
    positions = np.flatnonzero(labelling.accept(probabilities, thresholds).cpu().numpy())
    correct = mark(positions, probabilities.argmax(1).cpu().numpy()[positions]) if mark else None
    return positions, Acceptance(
        unlabelled=len(probabilities), accepted=len(positions), correct=correct
    )


def _lesson(
    task: Task,
    training: Training,
    site: Site,
    true: Integers,
    accepted: Integers,
    probabilities: Tensor,
) -> Lesson:
    recipe, counts = task.settings.recipe, np.array(task.labels_by_class)
    labels = probabilities.argmax(1).cpu().numpy()[accepted]
    labels = np.concatenate([site.labels[true], labels])
    scarcity = (1 - np.sqrt(counts / min(_AMPLE_LABELS, _AMPLE_SHARE * counts.mean()))).clip(min=0)
    return Lesson(
        site.images[np.concatenate([true, len(site.labels) + accepted])],
        F.one_hot(torch.from_numpy(labels), site.classes).to(probabilities),
        np.append(recipe.scarce * scarcity[site.labels[true]], [recipe.strong] * len(accepted)),
        len(true),
        training.label_worth,
    )


def _train(task: Task, training: Training, name: str, lesson: Lesson, trainer: Trainer) -> Update:
    recipe, dataset = task.settings.recipe, task.settings.dataset
    rng = generator(task.settings.seed, "training", name, task.round)
    steps = training.steps or recipe.steps_for(len(lesson.images))
    emphasis = lesson.emphasis(recipe.balance)
    order = draw(emphasis.cpu().numpy(), steps * recipe.batch_size, rng)
    rates = np.linspace(*training.learning_rates, steps, endpoint=False)
    if task.round == 1:
        rates *= np.minimum(1, np.arange(1, steps + 1) / _WARM_UP_STEPS)
    # With its own class shares added to the logits, a client need not bend the model toward them.
    shares = emphasis @ lesson.targets
    floor = _PSEUDO_FLOOR if training.thresholds else _TRUE_FLOOR
    labels = shares.new_tensor(task.labels_by_class) + 1
    floors = floor * labels / labels.mean()
    offsets = (shares + floors).log() if recipe.adjust_logits else torch.zeros_like(shares)
    augmentation = Augmentation(dataset.mirrored, dataset.shift, dataset.warp)
    seed = int(generator(task.settings.seed, "dropout", name, task.round).integers(2**62))
    trainer.fit(batches(lesson, order, recipe, augmentation, rng), rates.tolist(), offsets, seed)
    return Update(
        true_labels=lesson.true_labels,
        pseudo_labels=len(lesson.images) - lesson.true_labels,
        images_trained=len(order),
    )
