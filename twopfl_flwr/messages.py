"""What crosses the wire. A reply to a `Task` holds only weights and declared statistics."""

import threading
from collections.abc import Collection
from enum import IntEnum
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from numpy.typing import NDArray
from pydantic import Field, JsonValue

from twopfl_flwr.config.schema import (
    Amount,
    ClientType,
    Count,
    Frozen,
    PositiveCount,
    Settings,
    client_type,
)
from twopfl_flwr.data.scales import SiteScale
from twopfl_flwr.errors import InvalidUpdate
from twopfl_flwr.evaluation.decision import Decision
from twopfl_flwr.privacy.policy import Rule
from twopfl_flwr.statistics import Declared, Statistics

Weights = NDArray[np.float32]
Fingerprint = Annotated[int, Field(ge=0, lt=2**63, strict=True)]
# One folder name that is not hidden, as the server must not choose a path on a site.
RunName = Annotated[str, Field(pattern=r"^[0-9A-Za-z][0-9A-Za-z_-]{0,99}$")]
DELIVER = "query.keep"  # The type of the message that holds a `Delivery`.
SURVEY = "query.survey"
ASSESS = "query.assess"
ADVERTISE, SHARE, UNMASK = "query.advertise", "query.share", "query.unmask"  # Secure aggregation.
Subject = Literal["levels", "appearance", "features", "counts"]
FAMILIARITY = "familiarity"
# By subject, the totals of the surveys so far; and at last the arrays of the model's familiarity.
Reference = dict[str, Statistics]
ACTIVITIES = ("evaluation", "pseudo_labelling", "training")  # What a client spends its time on.
EVERY_TYPE: tuple[ClientType, ...] = ("I", "II", "III")
MOST_IMAGES = 10**8  # A site that hides its counts gives this for each that is not 0.
# Far beyond any trained weight or variance, and far below where float32 overflows.
_LARGEST_WEIGHT = 1e9
_decoding = threading.Lock()


class Failure(IntEnum):
    """The codes of error replies. A deployed site sends the code alone, without any text."""

    EXPLAINED = 100  # Its reason was written for the user.
    DATA = 101
    DEVICE = 102
    UNEXPECTED = 103
    METHOD = 104
    DIVERGED = 105  # It has withheld its own update, as not valid.
    MASKING = 106  # It cannot take this step of secure aggregation.
    KILLED = 107  # Its worker was, most likely for lack of memory.
    CHANGED = 110  # Its data is no longer what the run began with.


class Body(Frozen):
    def pack(self, **arrays: ArrayRecord) -> RecordDict:
        return RecordDict({"body": ConfigRecord({"json": self.model_dump_json()}), **arrays})

    @classmethod
    def unpack(cls, content: RecordDict) -> Self:
        return cls.model_validate_json(str(content.config_records["body"]["json"]))


def to_record(vector: NDArray[Any]) -> ArrayRecord:
    return ArrayRecord({"flat": Array(vector)})


def from_record(record: ArrayRecord) -> NDArray[Any]:
    return _decoded(record["flat"])


def _decoded(array: Array) -> NDArray[Any]:
    # NumPy parses a header with `ast`, which early Python 3.12 can fail at in two threads at once.
    with _decoding:
        return array.numpy()


def weights_in(content: RecordDict, name: str = "weights") -> Weights:
    weights = from_record(content.array_records[name])
    return weights.astype(np.float32) if weights.dtype == np.float16 else weights


def check_weights(weights: NDArray[Any], variances: NDArray[np.bool_]) -> None:
    """`variances` marks those among them."""
    # A wrapping strategy's arithmetic may have widened them.
    if weights.shape != variances.shape or weights.dtype not in (np.float32, np.float64):
        raise InvalidUpdate("its weights have the wrong shape or type")
    if not -_LARGEST_WEIGHT < weights.min() <= weights.max() < _LARGEST_WEIGHT:  # NaN fails too.
        raise InvalidUpdate("its weights hold NaN, infinity or huge values")
    if (weights[variances] < 0).any():
        raise InvalidUpdate("its weights hold a negative variance")


def weight_bytes(content: RecordDict) -> int:
    records = (content.array_records.get(name) for name in ("weights", "frozen", "baseline"))
    arrays = (record["flat"] for record in records if record)
    return sum(np.dtype(array.dtype).itemsize * array.shape[0] for array in arrays)


def pack_reference(reference: Reference) -> dict[str, ArrayRecord]:
    return {
        subject: ArrayRecord({name: Array(array) for name, array in totals.items()})
        for subject, totals in reference.items()
    }


def reference_in(content: RecordDict) -> Reference:
    return {
        subject: {name: _decoded(array) for name, array in sorted(record.items())}
        for subject in (*get_args(Subject), FAMILIARITY)
        if (record := content.array_records.get(subject))
    }


class Request(Body):
    """Server to client. Sent as it is, it asks for a `Profile`."""

    settings: Settings


class OtherClasses(Body):
    """In place of a `Profile`: how many of a site's class names were not declared."""

    count: PositiveCount


class Profile(Body):
    """What a client holds. If `bounded`, each count is only an upper bound."""

    name: Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,255}$")]
    labels_by_class: list[Count]
    held_out: Count  # For decisions during the run.
    unlabelled: Count
    scored_on: Count  # Labelled images that it never trains on.
    validated_on: Count  # Its own validation split.
    tested_on: Count = 0  # Of `scored_on`, those that are not among `labels_by_class`.
    channels: Literal[1, 3]
    repeats: Count = 0  # Images that it leaves out of its scores, as training has them too.
    fingerprint: Fingerprint | None = None  # Of its data. Format 1 had none.
    scale: SiteScale | None = None  # If it has deep images.
    frozen: Fingerprint | None = None  # Of the frozen parameters that its model is built with.
    lacks_backbone: bool = False
    bounded: bool = False
    withholds: list[Rule] = Field(default=[])  # The rules of its policy that keep scores back.
    # The server sets this, for a site that holds another kind of picture altogether.
    left_out: bool = False
    # Only simulated clients give these two.
    federation_size: PositiveCount | None = None
    device: str | None = None

    @property
    def labelled(self) -> int:
        return sum(self.labels_by_class)

    @property
    def type(self) -> ClientType:
        return client_type(self.labelled, self.unlabelled)

    def takes_part(self, types: Collection[ClientType]) -> bool:
        return self.type in types and not self.left_out


class Federation(Frozen):
    """Sums over the clients of the types that the method uses."""

    labels_by_class: list[Count]
    unlabelled: Count

    @property
    def classes(self) -> int:
        return len(self.labels_by_class)

    @property
    def labelled(self) -> int:
        return sum(self.labels_by_class)


class Round(Frozen):
    """A round's place among the three stages that the setting `rounds` gives the lengths of."""

    number: PositiveCount
    stage: int
    stage_lengths: list[Count]  # Less the rounds that early stopping has cut.
    learning_rates: tuple[Amount, Amount]  # At the first step and after the last.
    hold_out: bool  # Whether the held-out labels stay out of training.


class Plan(Frozen):
    """What a method wants done in a round."""

    phase: str
    types: tuple[ClientType, ...] = ("I", "II")  # Of the clients that train.
    unlabelled: bool = False  # Whether they train on unlabelled images too.
    thresholds: list[float] | None = None  # φ for each class, if they pseudo-label.
    reason: str | None = None  # For these thresholds.


class Question(Request):
    """A request for sums."""

    run: RunName
    statistics: Declared = Field(default_factory=dict)
    fingerprint: Fingerprint | None = None  # The client refuses if its data no longer has it.

    @property
    def step(self) -> str:
        """Names it within the run. A question that is asked again has the same."""
        raise NotImplementedError

    def is_by_site(self, statistic: str) -> bool:
        """Whether the server is to see each site's own, which is then never masked."""
        return False

    @property
    def masked(self) -> set[str]:
        """The statistics that leave only under a mask."""
        return {n for n in self.statistics if self.settings.masks and not self.is_by_site(n)}


class Survey(Question):
    """Sent before the first round: measure these sums over your images."""

    subject: Subject

    @property
    def step(self) -> str:
        return self.subject

    def is_by_site(self, statistic: str) -> bool:
        return statistic == "likeness"


class Task(Question):
    """Sent with the global model: measure these `statistics` and, if asked, train it."""

    round: Round
    plan: Plan
    federation: Federation
    state: dict[str, JsonValue]  # The method's.
    train: bool = False
    steps: PositiveCount | None = None  # None leaves them to the client, by its size.
    phase_thresholds: list[float] | None = None  # For the mask rate of a phase's final model.

    @property
    def step(self) -> str:
        return f"{self.settings.method.name} round {self.round.number}"


class Assessment(Question):
    """Sent with all the weights of the final model: score it, and look for signs of failure."""

    decision: Decision
    federation: Federation
    # The sites that the model may have trained at, if that is not all. Others score every label.
    trained_at: list[str] | None = None

    @property
    def step(self) -> str:
        return "assessment"

    def is_by_site(self, statistic: str) -> bool:
        return statistic != "reach"


class Delivery(Request):
    """Sent with all the weights of the final model, for the client to keep."""

    run: RunName
    decision: Decision
    card: str  # The model card, as far as this site may see it.
