"""The type and range of every setting. The defaults are in conf/."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, model_validator

from twopfl_flwr.errors import TwopflError
from twopfl_flwr.host import check_device, user_path
from twopfl_flwr.names import canonical

MAX_CLIENTS = 10_000
MAX_CLASSES = 1000

# These say where and how patiently a job runs, not what it computes.
OPERATIONAL = frozenset(
    {"out", "resume", "engine", "deployment", "device", "workers", "threads"}
    | {"timeout", "quorum", "grace", "wait", "report", "tensorboard", "model_reason"}
)
# A job or a migration fills these in. They are not the user's to set.
INTERNAL = frozenset(
    {"common_scale", "format_1", "adapt_input", "removed", "sha256", "model_reason"}
)

Count = Annotated[int, Field(ge=0, le=10**12, strict=True)]
PositiveCount = Annotated[int, Field(ge=1, le=10**12, strict=True)]
Amount = Annotated[float, Field(ge=0, le=1e9)]
PositiveAmount = Annotated[float, Field(gt=0, le=1e9)]
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
Distortion = Annotated[float, Field(ge=0, le=0.5)]
Span = tuple[Fraction, Fraction]
Scale = tuple[float, float]  # The stored values of a deep image that become black and white.
ImportPath = Annotated[str, Field(pattern=r"^\w+(\.\w+)+$")]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
ClientType = Literal["I", "II", "III"]
Schedule = Literal["tuned", "linear", "fixed"]


def client_type(labelled: int, unlabelled: int) -> ClientType:
    return "III" if not labelled else "II" if unlabelled else "I"


class Frozen(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class DatasetSettings(Frozen):
    source: Literal[
        "digits",
        "mnist",
        "fashion-mnist",
        "emnist",
        "medmnist",
        "cifar10",
        "cifar100",
        "svhn",
        "files",
        "sites",
    ]
    root: str | None
    name: str | None
    size: Annotated[PositiveCount, Field(le=4096)] | None
    channels: Literal[1, 3] | None
    classes: Annotated[tuple[str, ...], Field(min_length=2, max_length=MAX_CLASSES)] | None
    test: str | None
    rounds: tuple[Count, Count, Count]
    threshold_range: Span
    mirror: bool | None
    shift: Distortion
    warp: Distortion
    adapt: bool = Field(False, exclude_if=lambda adapts: not adapts)  # To each site's look.
    # A job fills these two in for its sites. They are not saved.
    common_scale: Scale | None = Field(None, exclude_if=lambda scale: scale is None)
    format_1: bool = Field(False, exclude_if=lambda is_old: not is_old)

    @property
    def path(self) -> Path:
        return user_path(str(self.root))

    @property
    def is_own(self) -> bool:
        """Whether it is the user's data, and not a public benchmark."""
        return self.source in ("files", "sites")

    def declared(self) -> tuple[tuple[str, ...], int]:
        """The classes and the image size, which a deployed server has no data to learn from."""
        if not self.classes or not self.size:
            raise TwopflError(
                "A deployment needs the classes and the image size. "
                "Declare them, as in dataset.classes=[normal,pneumonia] dataset.size=168."
            )
        return self.classes, self.size

    @property
    def mirrored(self) -> bool:
        if self.mirror is None:
            # Left and right tell organs apart, and a chest has its heart on one side.
            return not str(self.name).lower().startswith(("organ", "pneumonia"))
        return self.mirror

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.root and self.source != "sites":
            raise ValueError(f"dataset={self.source} needs a path. Set dataset.root.")
        if self.source != "medmnist" and self.mirror is None:
            raise ValueError("Set dataset.mirror to true or false.")
        if not self.is_own and self.source != "medmnist" and self.size is not None:
            raise ValueError(f"dataset={self.source} has one size. Leave dataset.size out.")
        if not self.is_own and (self.classes or self.channels):
            raise ValueError("dataset.classes and .channels are for dataset=files or sites only.")
        if self.source != "sites" and (self.test or self.adapt):
            key = "test" if self.test else "adapt"
            raise ValueError(f"dataset.{key} is for dataset=sites only. Leave it out.")
        if self.classes and len(set(map(canonical, self.classes)) - {""}) < len(self.classes):
            raise ValueError("dataset.classes holds a name twice, or a blank. List each once.")
        if self.source not in ("emnist", "medmnist") and self.name is not None:
            raise ValueError("dataset.name picks within dataset=emnist or dataset=medmnist only.")
        return self


class Protocol(Frozen):
    name: str
    clients: Annotated[PositiveCount, Field(le=MAX_CLIENTS)]
    mix: tuple[Amount, Amount, Amount]
    alpha: PositiveAmount
    labels: PositiveAmount | None
    partial: Annotated[float, Field(gt=0, lt=1)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not any(self.mix[:2]):
            raise ValueError("The federation has no labels. Put Type I or II in protocol.mix.")
        if self.labels is not None and self.labels > 1 and not self.labels.is_integer():
            raise ValueError("protocol.labels must be a share up to 1, or a whole number.")
        return self


class Phase(Frozen):
    name: str
    stages: Annotated[tuple[Literal[0, 1, 2], ...], Field(min_length=1)]
    types: Annotated[tuple[ClientType, ...], Field(min_length=1)]
    threshold: Schedule | None


class MethodSettings(Frozen):
    name: str
    reveal_labels: bool
    # Either the phases that methods/twopfl.py is to run, or a class with its own arguments.
    phases: tuple[Phase, ...] = ()
    target: ImportPath | None = Field(None, exclude_if=lambda target: target is None)
    arguments: dict[str, JsonValue] = Field({}, exclude_if=lambda arguments: not arguments)

    @property
    def label(self) -> str:
        """What logs and reports call it."""
        return str(self.target) if self.name == "custom" else self.name

    @property
    def types(self) -> set[ClientType]:
        """Of the clients that ever train."""
        return {kind for phase in self.phases for kind in phase.types} or {"I", "II", "III"}

    @property
    def first_types(self) -> tuple[ClientType, ...]:
        """Of the clients whose labels it starts from."""
        return self.phases[0].types if self.phases else ("I", "II")

    @property
    def uses_unlabelled(self) -> bool:
        return bool(self.target) or any(phase.threshold for phase in self.phases)

    @property
    def is_labels_only(self) -> bool:
        """Whether it trains on every true label and nothing else: the baseline for the rest."""
        every_label = all({"I", "II"} <= set(phase.types) for phase in self.phases)
        return every_label and not (self.uses_unlabelled or self.reveal_labels)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.target) == bool(self.phases):
            raise ValueError("method=custom goes with method.target, as in my_module.MyMethod.")
        if self.arguments and not self.target:
            raise ValueError(f"method={self.name} has no arguments. Its settings are the recipe's.")
        if self.phases and [stage for phase in self.phases for stage in phase.stages] != [0, 1, 2]:
            raise ValueError("method.phases must cover stages 0, 1 and 2, once each and in order.")
        return self


class Optimiser(Frozen):
    momentum: Annotated[float, Field(ge=0, lt=1)]
    weight_decay: Amount
    clip: PositiveAmount
    orthogonal_rate: Amount
    bfloat16: bool


class Labelling(Frozen):
    neighbours: Count
    align: bool | None  # None until the model is known.


class Recipe(Frozen):
    name: str
    batch_size: Annotated[int, Field(ge=2, le=65_536, strict=True)]
    epochs: PositiveAmount
    min_steps: PositiveCount
    max_steps: PositiveCount
    equal_steps: bool
    learning_rate: Annotated[float, Field(gt=0, le=10)]
    decay: tuple[Span, Span, Span]
    optimiser: Optimiser
    mixup: Amount
    augment: bool
    strong: Fraction
    adjust_logits: bool
    weighting: Literal["type", "images", "classes"]
    class_bias: bool
    label_share: Annotated[float, Field(ge=0, lt=1)]
    alternate_from: Count | None
    hold_out: Annotated[float, Field(ge=0, le=0.5)]
    labelling: Labelling
    send_float16: bool = Field(False, exclude_if=lambda halves: not halves)
    # The removed settings that a stored run began with.
    removed: dict[str, JsonValue] = Field({}, exclude_if=lambda removed: not removed)

    def steps_for(self, images: float) -> int:
        wanted = math.ceil(self.epochs * images / self.batch_size)
        return min(max(wanted, self.min_steps), self.max_steps)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_steps > self.max_steps:
            raise ValueError(
                f"recipe.min_steps={self.min_steps} exceeds recipe.max_steps={self.max_steps}. "
                "Change either."
            )
        return self


class Model(Frozen):
    name: Literal[
        "auto",
        "pretrained",
        "small",
        "wide",
        "compact",
        "resnet18",
        "timm",
        "timm-frozen",
        "custom",
    ]
    # A bare name, so that neither a server nor a model file can point timm at a path.
    backbone: Annotated[str, Field(pattern=r"^(timm/)?\w[\w.-]*$")] | None = None
    min_size: Annotated[PositiveCount, Field(le=4096)] | None = None
    target: ImportPath | None = None
    arguments: dict[str, JsonValue] = {}
    # Whether a backbone gets its own interpolation and least size, and a vision transformer the
    # size asked for. It is false only in what format 1 stored.
    adapt_input: bool = Field(False, exclude_if=lambda adapts: not adapts)
    tuned_blocks: Count = Field(0, exclude_if=lambda blocks: not blocks)
    block_rate: PositiveAmount | None = Field(None, exclude_if=lambda rate: rate is None)
    # Of a frozen backbone's weights. A job fills it in for its sites.
    sha256: Sha256 | None = Field(None, exclude_if=lambda sha256: sha256 is None)

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    @property
    def frozen(self) -> bool:
        """Whether a backbone's outputs are computed once, and stand for the images."""
        return self.name in ("timm-frozen", "pretrained")

    @model_validator(mode="after")
    def _check(self) -> Self:
        is_transformer = self.name in ("auto", "pretrained")
        has_backbone = is_transformer or self.name.startswith("timm")
        if has_backbone != bool(self.backbone) or (self.min_size and not self.backbone):
            raise ValueError(
                "model.backbone and .min_size go with model=pretrained, timm or timm-frozen."
            )
        if is_transformer != bool(self.block_rate) or (self.tuned_blocks and not is_transformer):
            raise ValueError("model.tuned_blocks and .block_rate go with model=pretrained.")
        if (self.name == "custom") != bool(self.target) or (self.arguments and not self.target):
            raise ValueError("model=custom goes with model.target, as in my_module.MyNetwork.")
        return self


class Threshold(Frozen):
    schedule: Schedule
    range: Span
    value: Fraction | None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.range[0] > self.range[1]:
            raise ValueError("Give threshold.range as [lowest,highest].")
        if (self.schedule == "fixed") != (self.value is not None):
            raise ValueError("threshold.schedule=fixed and threshold.value go together. Set both.")
        return self


class OperatingPoint(Frozen):
    positive: str | None = None
    sensitivity: Annotated[float, Field(gt=0, lt=1)] | None = None
    specificity: Annotated[float, Field(gt=0, lt=1)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.sensitivity) + bool(self.specificity) != (self.positive is not None):
            raise ValueError(
                "Set operating_point.positive to a class, with either operating_point.sensitivity "
                "or .specificity, as in operating_point.sensitivity=0.95."
            )
        return self


class Privacy(Frozen):
    secure_aggregation: bool = False
    epsilon: Annotated[float, Field(ge=0.05, le=50)] | None = None
    delta: Annotated[float, Field(ge=1e-12, le=0.01)] = 1e-5


class Settings(Frozen):
    dataset: DatasetSettings
    protocol: Protocol
    method: MethodSettings
    recipe: Recipe
    model: Model
    model_reason: str | None = Field(None, exclude_if=lambda reason: not reason)  # Of model=auto.
    init: str | None = Field(None, exclude_if=lambda run: run is None)
    rounds: tuple[Count, Count, Count]
    patience: PositiveCount | None
    threshold: Threshold
    class_shares: Annotated[tuple[PositiveAmount, ...], Field(min_length=2)] | None
    operating_point: OperatingPoint = Field(
        OperatingPoint(), exclude_if=lambda point: point.positive is None
    )
    compare: bool = Field(False, exclude_if=lambda compares: not compares)
    privacy: Privacy = Field(Privacy(), exclude_if=lambda privacy: privacy == Privacy())
    participation: PositiveFraction
    seed: Annotated[int, Field(ge=0, strict=True)]
    search: bool
    out: str | None
    resume: bool
    report: bool
    tensorboard: bool
    engine: Literal["local", "simulation", "deployment"]
    deployment: str
    device: Annotated[str, AfterValidator(check_device)]
    workers: PositiveCount | None
    threads: Annotated[PositiveCount, Field(le=1024)]
    timeout: PositiveAmount
    quorum: PositiveCount | None
    grace: Amount
    wait: PositiveAmount

    @property
    def trains(self) -> bool:
        """If not, the model of `init` is only scored."""
        return any(self.rounds)

    @property
    def masks(self) -> bool:
        return self.privacy.secure_aggregation

    @property
    def is_private(self) -> bool:
        """Whether it runs under differential privacy."""
        return self.privacy.epsilon is not None

    @property
    def sends_float16(self) -> bool:
        """Rounding would lose a backbone's small steps, and spoil a custom model's counters."""
        model = self.model
        is_delicate = model.name in ("custom", "timm") or bool(model.tuned_blocks)
        return self.recipe.send_float16 and not is_delicate

    @property
    def hides_counts(self) -> bool:
        return self.masks or self.is_private

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.trains and self.init:
            if self.compare or self.operating_point.positive:
                raise ValueError("compare and operating_point need training. Raise rounds.")
        elif not 1 <= self.rounds[0] <= sum(self.rounds) <= 100_000:
            raise ValueError(
                "rounds needs at least 1 in Phase 1, and at most 100,000 in all. To score a model "
                "without training it, add init=RUN to rounds=[0,0,0]."
            )
        if self.compare and self.operating_point.positive:
            raise ValueError(
                "compare=true judges the most probable class. Leave operating_point out."
            )
        if self.compare and self.dataset.source != "sites":
            raise ValueError("compare=true is for dataset=sites. Otherwise sweep over method=.")
        if self.resume and not self.out:
            raise ValueError("resume=true needs the run's folder. Set out=.")
        if self.engine == "deployment" and self.dataset.source == "files":
            raise ValueError("In a deployment each site names its own data. Use dataset=sites.")
        if self.patience and not any(self.rounds[1:]):
            raise ValueError(
                "patience cannot shorten a job's last phase. Add a later one to rounds."
            )
        if self.patience and not self.recipe.hold_out:
            raise ValueError("patience needs held-out labels. Set recipe.hold_out=0.1.")
        return self
