"""Methods, a file each. docs/extending.md shows how to write one."""

from collections.abc import Mapping

from pydantic import JsonValue

from twopfl_flwr.config.schema import MethodSettings, Settings
from twopfl_flwr.errors import MethodError, TwopflError
from twopfl_flwr.learning.custom import find_class
from twopfl_flwr.messages import EVERY_TYPE, Federation, Plan, Profile, Round
from twopfl_flwr.methods.base import Method, Update
from twopfl_flwr.methods.client import Client
from twopfl_flwr.methods.parts.pseudo_labels import accept
from twopfl_flwr.methods.private import PrivateDescent
from twopfl_flwr.methods.supervised import Supervised
from twopfl_flwr.methods.twopfl import TwoPhase
from twopfl_flwr.statistics import Statistic

__all__ = [
    "EVERY_TYPE",
    "Client",
    "Method",
    "Plan",
    "Profile",
    "Round",
    "Statistic",
    "Supervised",
    "Update",
    "accept",
]


def method_class(settings: MethodSettings) -> type[Method]:
    if not settings.target:
        return TwoPhase
    try:
        return find_class(settings.target, Method)  # type: ignore[type-abstract]
    except TwopflError as error:
        raise MethodError(str(error)) from error


def create(settings: Settings, federation: Federation, state: Mapping[str, JsonValue]) -> Method:
    kind = PrivateDescent if settings.is_private else method_class(settings.method)
    return kind(settings, federation, state)
