"""Unrolls a method's phases into rounds."""

from dataclasses import dataclass

from twopfl_flwr.config.schema import Phase, Settings
from twopfl_flwr.messages import Profile


@dataclass(frozen=True)
class Round:
    phase: Phase
    stage: int
    learning_rates: tuple[float, float]
    pseudo_label: bool
    hold_out: bool

    def images_of(self, client: Profile) -> int:
        """The most that it has to train on."""
        usable = client.labelled + self.pseudo_label * client.unlabelled
        return usable if client.type in self.phase.types else 0


def plan_rounds(settings: Settings, labelled: int) -> list[Round]:
    recipe = settings.recipe
    # Few labels are soon known by heart, and a round on them alone only undoes the others.
    plentiful = recipe.alternate_from is not None and labelled >= recipe.alternate_from
    alternate = plentiful and sum(settings.rounds[1:]) > 1
    final_stage = max(stage for stage, count in enumerate(settings.rounds) if count)
    rounds = []
    for phase in settings.method.phases:
        for stage in phase.stages:
            count = settings.rounds[stage]
            start, end = (recipe.learning_rate * level for level in recipe.decay[stage])
            slope = (end - start) / max(count, 1)
            for index in range(count):
                # Counted from the end, so that the job closes on true labels.
                rounds_left = sum(settings.rounds[stage:]) - index - 1
                true_labels_turn = alternate and stage > 0 and rounds_left % 2 == 0
                rounds.append(
                    Round(
                        phase,
                        stage,
                        (start + slope * index, max(0, start + slope * (index + 1))),
                        pseudo_label=phase.threshold is not None and not true_labels_turn,
                        # The last stage trains on the held-out labels too, so none is wasted.
                        hold_out=stage < final_stage,
                    )
                )
    return rounds
