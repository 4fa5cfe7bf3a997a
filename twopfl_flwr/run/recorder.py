"""Watches the Strategy: scores each round's model, shows it and writes it down."""

from twopfl_flwr.data.images import Dataset
from twopfl_flwr.learning import model_file
from twopfl_flwr.learning.network import Network
from twopfl_flwr.messages import Weights
from twopfl_flwr.run import scoring
from twopfl_flwr.run.display import ShowRound
from twopfl_flwr.run.folder import MODEL, RESULT, RunFolder
from twopfl_flwr.run.result import FORMAT, PhaseResult, RunResult
from twopfl_flwr.stopwatch import Stopwatch
from twopfl_flwr.strategy.records import PhaseRecord, RoundRecord


class Recorder:
    def __init__(
        self, folder: RunFolder, dataset: Dataset, network: Network, show: ShowRound
    ) -> None:
        self._folder, self._dataset, self._network, self._show = folder, dataset, network, show
        self._phases: list[PhaseResult] = []
        self._images_trained = 0
        self._clock = Stopwatch()

    def round_ended(self, record: RoundRecord, weights: Weights) -> None:
        with self._clock.timing("scoring"):
            self._network.load(weights)
            self._confusion = scoring.confusion_matrix(self._network, self._dataset.test)
        self._images_trained += record.images_trained
        accuracy = scoring.accuracy(self._confusion)
        self._folder.add_round({**record.model_dump(), "accuracy": accuracy})
        self._show(record, accuracy)

    def clients_spent(self, seconds: dict[str, float]) -> None:
        self._clock.add(seconds)

    def phase_ended(self, record: PhaseRecord) -> None:
        accuracy = scoring.accuracy(self._confusion)
        self._phases.append(PhaseResult(**record.model_dump(), accuracy=accuracy))

    def finish(self, start_up: float, seconds: float) -> RunResult:
        """Save the last round's model, then the result, whose presence marks a finished run."""
        dataset, network = self._dataset, self._network
        result = RunResult(
            format=FORMAT,
            accuracy=scoring.accuracy(self._confusion),
            balanced_accuracy=scoring.balanced_accuracy(self._confusion),
            val_accuracy=scoring.accuracy(scoring.confusion_matrix(network, dataset.val))
            if dataset.val
            else None,
            seconds=seconds,
            images_trained=self._images_trained,
            phases=self._phases,
            classes=list(dataset.classes),
            confusion=self._confusion.tolist(),
            timing={"start_up": start_up, **self._clock.seconds},
        )
        self._folder.write(MODEL, model_file.serialise(network, dataset.classes))
        self._folder.write(RESULT, result.model_dump_json(indent=1).encode())
        return result
