"""2PFL (Aladwani, Anagnostopoulos, Parambath and Deligianni, ECML PKDD 2024).

Phase 1 trains on true labels. In Phases 2 and 2+, clients also train on the pseudo-labels whose
confidence reaches φ. The poster's baselines are this method with other `method.phases`.
"""

import logging

import numpy as np
from torch import Tensor

from twopfl_flwr.config.schema import Phase
from twopfl_flwr.messages import Plan, Profile, Round
from twopfl_flwr.methods.base import Values
from twopfl_flwr.methods.client import Client
from twopfl_flwr.methods.parts import alignment, back_off, thresholds
from twopfl_flwr.methods.parts.pseudo_labels import accept, refine
from twopfl_flwr.methods.supervised import Supervised
from twopfl_flwr.statistics import Declared, Floats, Statistic, Statistics

log = logging.getLogger(__name__)
_LABEL_SAMPLE = 256
_LOCAL_STEPS = 10


class TwoPhase(Supervised):
    class State(Supervised.State):
        thresholds: list[float] | None = None  # Tuned on the last round's pseudo-labels.
        class_factors: list[float] | None = None  # For the clients' class totals.
        harms: int = 0  # The first raises φ, and the second ends pseudo-labelling.
        has_trained_at_phi: bool = False  # False until a round has used a new φ.

    state: State

    def plan(self, round: Round) -> Plan:
        phase, harms = self._phase(round.stage), self.state.harms
        plan = Plan(phase=phase.name, types=phase.types)
        if not phase.threshold or harms > 1 or self._is_true_label_turn(round):
            return plan
        settings, classes = self.settings.threshold, self.federation.classes
        low, high = settings.range
        if harms:
            phis, reason = [max(high, settings.value or 0)] * classes, "raised, after harm"
        elif phase.threshold == "fixed":
            phis, reason = [settings.value or 0] * classes, "fixed"
        elif phase.threshold == "linear":
            phi = high + (low - high) * self._progress(round)
            phis, reason = np.full(classes, phi).round(6).tolist(), f"falling from {high} to {low}"
        elif self.state.thresholds:
            phis, reason = self.state.thresholds, "tuned on the last round's confidences"
        else:
            phis, reason = [low] * classes, "the bottom of its range, until confidences are known"
        return plan.but(unlabelled=True, thresholds=phis, reason=reason)

    def statistics(self, round: Round, plan: Plan, client: Profile) -> Declared:
        declared = super().statistics(round, plan, client)
        if plan.thresholds:
            shape = (self.federation.classes, thresholds.BINS)
            declared["confidence"] = Statistic(shape=shape, limit=client.unlabelled)
            declared["predicted"] = Statistic(shape=shape[:1], limit=client.unlabelled + shape[0])
            # Held-out labels can judge a model only until it has trained on them.
            if round.hold_out:
                declared["changes"] = Statistic(shape=(3,), limit=client.held_out, everyone=True)
        return declared

    def update(self, round: Round, plan: Plan, totals: Statistics) -> None:
        super().update(round, plan, totals)
        if "confidence" in totals and totals["confidence"].any():
            confidence = totals["confidence"]
            self.state.thresholds = thresholds.tune(confidence, *self.settings.threshold.range)
            self.state.class_factors = alignment.factors(
                confidence.sum(1), totals["predicted"], self.settings.class_shares
            )
        if "changes" in totals:
            self._back_off(round, totals["changes"])

    def evaluate(self, client: Client) -> Values:
        values = dict(super().evaluate(client))
        if client.is_asked_for("changes"):
            right = client.held_out_probabilities.argmax(1) == client.held_out.labels
            if "right_before" in client.memory:
                values["changes"] = back_off.changes(client.memory["right_before"], right)
            client.memory.setdefault("right_before", right)
        return values

    def predict(self, client: Client) -> Tensor:
        (logits, features), labelling = client.outputs, self.recipe.labelling
        if not (len(logits) and (labelling.align or self.settings.class_shares)):
            return refine(logits, features, labelling)
        trust = self._trust_in_labels(client)
        totals = self._class_totals(client, trust)
        if trust > 0.5:
            # A model that has just seen such labels knows this client's classes best, as in SAGE.
            size, rate = max(2, self.recipe.batch_size // 2), self.recipe.learning_rate / 2
            batches = self.batches(client, client.labels, _LOCAL_STEPS, size)
            logits = logits.lerp(client.fine_tuned_logits(batches, _LOCAL_STEPS, rate), 0.5)
        return refine(logits, features, labelling, totals)

    def train(self, client: Client) -> Values | None:
        if not (client.plan.thresholds and len(client.unlabelled)):
            return super().train(client)
        probabilities = self.predict(client)
        confidence = thresholds.histogram(probabilities)
        predicted = client.outputs[0].softmax(1).sum(0).round().cpu().numpy()
        client.memory["class_totals"] = confidence.sum(1)
        self.fit(client, accept(probabilities, client.plan.thresholds), self.recipe.strong)
        return {"confidence": confidence, "predicted": predicted}

    def _trust_in_labels(self, client: Client) -> float:
        """How far its labelled images can stand for its unlabelled ones."""
        if not len(client.labels):
            return 0
        sample = client.generator("alignment").permutation(len(client.labels))[:_LABEL_SAMPLE]
        labelled, _ = client.network.infer(client.images[sample])
        return alignment.representativeness(labelled, client.outputs[0])

    def _class_totals(self, client: Client, trust: float) -> Floats:
        """Those to align the client's pseudo-labels with."""
        logits, totals = client.outputs[0], client.memory.get("class_totals")
        if totals is None:
            totals = alignment.estimate_totals(logits.softmax(1))
        if self.state.class_factors:
            totals = alignment.rescale(totals, self.state.class_factors)
        return alignment.toward_labels(totals, client.labels, trust, logits) if trust else totals

    def _phase(self, stage: int) -> Phase:
        return next(phase for phase in self.settings.method.phases if stage in phase.stages)

    def _is_true_label_turn(self, round: Round) -> bool:
        """With plenty of labels, every other round after Phase 1 uses them alone, as does the last.

        A few labels are soon memorised, and a round on them alone would only undo the others.
        """
        least, lengths = self.recipe.alternate_from, round.stage_lengths
        alternates = (
            least is not None and self.federation.labelled >= least and sum(lengths[1:]) > 1
        )
        return alternates and round.stage > 0 and (sum(lengths) - round.number) % 2 == 0

    def _progress(self, round: Round) -> float:
        """From 0 at the first round with pseudo-labels to 1 at the last."""
        lengths = round.stage_lengths
        labelling = [n * bool(self._phase(stage).threshold) for stage, n in enumerate(lengths)]
        done = round.number - 1 - sum(lengths[: round.stage]) + sum(labelling[: round.stage])
        return done / max(sum(labelling) - 1, 1)

    def _back_off(self, round: Round, changes: Floats) -> None:
        state, tests = self.state, sum(round.stage_lengths[:2]) - 1
        harmed = state.has_trained_at_phi and back_off.shows_harm(changes, tests)
        state.has_trained_at_phi = not harmed
        if harmed:
            state.harms += 1
            log.warning(
                "Pseudo-labels do harm: of %d held-out images, the model has lost %d that it had "
                "right before them, and gained %d. %s",
                *(changes.sum(), *changes[:2]),
                "Going on with true labels only" if state.harms > 1 else "Raising φ to its highest",
            )
