"""Everything that crosses the wire: one typed JSON body and, sometimes, one vector of weights."""

from enum import IntEnum
from typing import Annotated, Literal, Self

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from numpy.typing import NDArray
from pydantic import Field

from twopfl_flwr.config.schema import (
    Amount,
    ClientType,
    Count,
    Fraction,
    Frozen,
    PositiveCount,
    Settings,
    client_type,
)
from twopfl_flwr.data.scales import SiteScale

FIT_SAMPLE = 100
Weights = NDArray[np.float32]
# Counts of images by predicted class, then by confidence in this many equal steps from 0 to 1.
CONFIDENCE_BINS = 20
Histogram = list[list[Count]]
# Rows of: a true class, a predicted one, and how many images. A whole table would be mostly zeros.
Confusion = list[tuple[Count, Count, PositiveCount]]
Fingerprint = Annotated[int, Field(ge=0, lt=2**63, strict=True)]
# Rows of: a predicted class, the runner-up, the first's lead in whole logits, and how many images.
Contests = list[tuple[Count, Count, Count, PositiveCount]]
LARGEST_LEAD = 8
BALANCE_UNITS = 100  # What all the labels of a class weigh together in a `Balance`.
# One folder name that is not hidden, as the server must not choose a path on a site.
RunName = Annotated[str, Field(pattern=r"^[0-9A-Za-z][0-9A-Za-z_-]{0,99}$")]


class Failure(IntEnum):
    """The codes of error replies. A deployed site sends the code alone, without any text."""

    EXPLAINED = 100  # Its reason was written for the user.
    DATA = 101
    DEVICE = 102
    UNEXPECTED = 103
    CHANGED = 110  # Its data is no longer what the run began with.


class Body(Frozen):
    def pack(self, weights: ArrayRecord | None = None) -> RecordDict:
        content = RecordDict({"body": ConfigRecord({"json": self.model_dump_json()})})
        if weights is not None:
            content["weights"] = weights
        return content

    @classmethod
    def unpack(cls, content: RecordDict) -> Self:
        return cls.model_validate_json(str(content.config_records["body"]["json"]))


def to_record(weights: Weights) -> ArrayRecord:
    return ArrayRecord({"flat": Array(weights)})


def from_record(record: ArrayRecord) -> Weights:
    return record["flat"].numpy()


def weights_in(content: RecordDict) -> Weights:
    return from_record(content.array_records["weights"])


class Request(Body):
    """Server to client. Sent as it is, it asks for a `Profile`."""

    settings: Settings


class OtherClasses(Body):
    """In place of a `Profile`: how many of a site's class names were not declared."""

    count: PositiveCount


class Profile(Body):
    """What a client holds."""

    name: Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,255}$")]
    labels_by_class: list[Count]
    held_out: Count
    unlabelled: Count
    scored_on: Count  # Labelled images that it never trains on.
    validated_on: Count  # Its own validation split.
    channels: Literal[1, 3]
    repeats: Count = 0  # Images that it leaves out of its scores, as training has them too.
    fingerprint: Fingerprint | None = None  # Of its data. Format 1 had none.
    scale: SiteScale | None = None  # If it has deep images.
    # Only simulated clients give these two.
    federation_size: PositiveCount | None = None
    device: str | None = None

    @property
    def labelled(self) -> int:
        return sum(self.labels_by_class)

    @property
    def type(self) -> ClientType:
        return client_type(self.labelled, self.unlabelled)


class Training(Frozen):
    steps: PositiveCount | None  # None leaves it to the client, by how much it has to train on.
    learning_rates: tuple[Amount, Amount]  # At the first step and after the last.
    label_worth: Amount  # How many pseudo-labelled images one true label weighs.
    thresholds: list[Fraction] | None  # φ for each class; None means true labels only.


class Task(Request):
    """Sent with the global model: report on it and, if `training` is set, train it."""

    round: PositiveCount
    labels_by_class: list[Count]  # In the whole federation.
    balance: bool = False  # Asks for a `Balance`.
    contests: bool = False  # Asks for the `Contests` among its unlabelled images.
    shift: list[float] | None = None  # The part of the model's class bias that unmixing gave.
    # The model has not seen the held-out labels, so they can judge it.
    validate_model: bool = False
    hold_out: bool = False  # Keep them out of this round's training too.
    anchor: list[Amount] | None = None  # The class totals that its pseudo-labels should stay near.
    survey: list[Fraction] | None = None  # Count what the model would accept at these φ.
    training: Training | None = None
    # "accuracy" asks for a confusion matrix; "all", also for what AUC and calibration need.
    score: Literal["accuracy", "all"] | None = None
    closing: bool = (
        False  # This is the final model: score it on validation and training labels too.
    )
    keep_as: RunName | None = None  # Only keep the model, under this name.
    fingerprint: Fingerprint | None = None  # Refuse if the data no longer has it.


class Acceptance(Frozen):
    unlabelled: Count
    accepted: Count
    correct: Count | None  # Known in simulation only, and only ever reported.


class Validation(Frozen):
    """How the model did on held-out true labels."""

    images: Count
    correct: Count
    labelled: Histogram
    labelled_correctly: Histogram


class Balance(Frozen):
    """By class, the weight of a site's labels, and the weight that the model gives the class."""

    due: list[Count]
    given: list[Count]


class Update(Frozen):
    true_labels: Count
    pseudo_labels: Count
    images_trained: Count


class Detail(Frozen):
    """Sums, so that adding sites' together is exact."""

    # By step of confidence: images, right answers, and the sum of the confidences in per cent.
    images: list[Count]
    correct: list[Count]
    percents: list[Amount]
    # By class: pairs of an image in it and one outside it; twice those that it ranks rightly.
    pairs: list[Count]
    ranked_twice: list[Count]


class Scores(Frozen):
    confusion: Confusion
    detail: Detail | None = None


class Report(Body):
    """The answer to a `Task`. It comes with new weights if `update` is set."""

    update: Update | None = None
    validation: Validation | None = None
    balance: Balance | None = None
    confidence: Histogram | None = None  # Of its pseudo-labels, which draw on its class mix.
    predicted: list[Count] | None = None  # The classes that the model gives them by itself.
    contests: Contests | None = None
    pseudo_labels: Acceptance | None = None
    survey: Acceptance | None = None
    test: Scores | None = None
    val: Scores | None = None
    fit: Scores | None = None  # On a sample of the labels that it trained on.
    seconds: Annotated[dict[str, Amount], Field(max_length=8)]  # Empty from a deployed site.
