"""What a method is: a server half and a client half, which talk through sums."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, JsonValue
from torch import Tensor

from twopfl_flwr.config.schema import Frozen, Settings
from twopfl_flwr.messages import Federation, Plan, Profile, Round, Weights
from twopfl_flwr.methods.client import Client
from twopfl_flwr.methods.parts.averaging import weighted_mean
from twopfl_flwr.statistics import Declared, Statistics

Values = Mapping[str, ArrayLike]


@dataclass(frozen=True)
class Update:
    client: Profile
    weights: NDArray[Any]  # Float32, but for the exact mean that masks give.
    weight: float  # In the average.


class Method(ABC):
    """It is built anew for each round and each client, so attributes of its own do not last."""

    class Arguments(Frozen):
        """Its settings, with their defaults. Users give them as method.arguments.NAME."""

    class State(BaseModel):
        """What the server has learnt. It is saved with each checkpoint, and sent to the clients."""

    def __init__(
        self, settings: Settings, federation: Federation, state: Mapping[str, JsonValue]
    ) -> None:
        self.settings, self.recipe, self.federation = settings, settings.recipe, federation
        self.arguments = self.Arguments.model_validate(settings.method.arguments)
        self.state = self.State.model_validate(state)
        # Arrays that are saved with each checkpoint too, but stay on the server.
        self.memory: dict[str, NDArray[Any]] = {}

    @classmethod
    def needs_single_updates(cls, settings: Settings) -> bool:
        """If not, it can be masked. `aggregate` is then given one update: the weighted mean."""
        return cls.aggregate is not Method.aggregate

    # The server's half, in the order of a round.

    @abstractmethod
    def plan(self, round: Round) -> Plan:
        """It may be asked twice, or a round ahead, so it must not change the state."""

    def statistics(self, round: Round, plan: Plan, client: Profile) -> Declared:
        """What `evaluate` and `train` return. Names and shapes must not depend on the client."""
        return {}

    def weight_limit(self, client: Profile) -> float:
        """The most that this client's update may claim to weigh."""
        return client.labelled + client.unlabelled

    def aggregate(self, round: Round, updates: Iterable[Update]) -> Weights | None:
        """The next weights, or None to keep the last. `updates` has one or more; read it once."""
        return weighted_mean((update.weights, update.weight, None) for update in updates)

    def update(self, round: Round, plan: Plan, totals: Statistics) -> None:  # noqa: B027
        """Change the state, given the sums of the clients' statistics."""

    def step(self, round: Round, weights: Weights, totals: Statistics) -> Weights:
        """The server's own change to the next weights."""
        return weights

    def class_bias(self) -> list[float] | None:
        """To be added to the global model's logits. Training does not see it."""
        return None

    # The clients' half.

    def evaluate(self, client: Client) -> Values:
        """Measure the global model, for the statistics that are declared for `everyone`."""
        return {}

    def predict(self, client: Client) -> Tensor:
        """Class probabilities for all its unlabelled images, from the global model."""
        return client.outputs[0].softmax(1)

    @abstractmethod
    def train(self, client: Client) -> Values | None:
        """Call `client.fit`, and return the other statistics."""
