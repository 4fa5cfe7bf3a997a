"""Which statistics each client is asked for: the method's own, and those common to all methods."""

from dataclasses import dataclass

from twopfl_flwr.errors import MethodError
from twopfl_flwr.evaluation import decision, familiarity, scoring
from twopfl_flwr.messages import ACTIVITIES, Profile, Task
from twopfl_flwr.methods import Method
from twopfl_flwr.statistics import Declared, Statistic

_FIT_SAMPLE = 100
_MOST_STEPS = 100  # Times the recipe's, as a method may take more.


@dataclass(frozen=True)
class Requests:
    method: Method
    task: Task
    is_final: bool = False  # The model is the last, and nobody trains.
    sites_score: bool = False  # The server has no test set.
    held_out_is_unseen: bool = False  # The model has not trained on the held-out labels.
    features: int = 0  # That familiarity is judged by.
    head_inputs: int = 0

    def of(self, client: Profile, trains: bool) -> Declared:
        """Every client gets the same names. What it is not to send has a limit of 0."""
        # A client that the method leaves out only scores the model.
        takes_part = client.takes_part(self.task.settings.method.types)
        common = self._scores(client, takes_part) | self._training(client, trains)
        own = {}
        if not self.is_final:
            own = self.method.statistics(self.task.round, self.task.plan, client)
        for name, statistic in own.items():
            if name in common:
                raise MethodError(f"The name of the statistic {name!r} is taken. Choose another.")
            is_asked = trains or (takes_part and statistic.everyone)
            common[name] = statistic.but(limit=statistic.limit * is_asked)
        is_timed = self.task.settings.engine != "deployment" and any(
            s.limit for s in common.values()
        )
        return common | {"seconds": Statistic(shape=(len(ACTIVITIES),), limit=1e9 * is_timed)}

    def _training(self, client: Profile, trains: bool) -> Declared:
        recipe = self.task.settings.recipe
        images = _MOST_STEPS * recipe.max_steps * recipe.batch_size
        head = self.task.federation.classes, self.head_inputs
        private = {"gradient": Statistic(shape=head, limit=trains)}
        return (private if self.task.settings.is_private else {}) | {
            "weight": Statistic(limit=trains * self.method.weight_limit(client)),
            "images_trained": Statistic(limit=trains * images),
            "pseudo_labels": Statistic(shape=(4,), limit=trains * (images + client.unlabelled)),
        }

    def _scores(self, client: Profile, takes_part: bool) -> Declared:
        """`fit` is measured on a sample of the labels that the model was trained on."""
        task, classes = self.task, self.task.federation.classes
        tests = self.is_final or (self.sites_score and task.round.number > 1)
        held_out = self.held_out_is_unseen * takes_part * client.held_out
        sample = self.is_final * min(client.labelled, _FIT_SAMPLE)
        unlabelled = bool(task.phase_thresholds) * takes_part * client.unlabelled
        declared = {
            "held_out": Statistic(shape=(classes, 2), limit=held_out, exact=True),
            "test": scoring.declare_moments(tests * client.scored_on),
            "val": scoring.declare_moments(self.is_final * client.validated_on),
            "fit": Statistic(shape=(classes, 2), limit=sample),
            "fit_ranks": Statistic(shape=(classes, 3), limit=sample**2),
            "phase_pseudo_labels": Statistic(shape=(4,), limit=unlabelled),
        }
        # Held-out labels calibrate the last model that has not trained on them.
        is_last = self.is_final or not task.round.hold_out
        is_last &= not task.settings.init  # The earlier run's last phase has trained on them.
        unseen = is_last * held_out + self.is_final * client.validated_on
        declared |= decision.declare(unseen, task.settings.operating_point)
        if self.is_final and task.settings.dataset.source == "sites":
            images = takes_part * (client.labelled + client.unlabelled)
            declared |= familiarity.declare_sums(classes, self.features, images)
        return declared
