"""Names the mistake when a method's server half returns what the Strategy cannot use."""

import numpy as np
from pydantic import JsonValue

from twopfl_flwr.errors import MethodError
from twopfl_flwr.messages import Plan, Round, Weights
from twopfl_flwr.methods import Method


def plan(method: Method, round: Round) -> Plan:
    planned, classes = method.plan(round), method.federation.classes
    if not (isinstance(planned, Plan) and planned.types):
        raise MethodError("The method's `plan` must return a Plan with at least one client type.")
    if planned.thresholds is not None and len(planned.thresholds) != classes:
        raise MethodError(
            f"The method's `plan` must give {classes} thresholds, one for each class."
        )
    return planned


def weights(aggregated: Weights, like: Weights) -> Weights:
    """Returns a copy."""
    if np.shape(aggregated) != like.shape or not np.isfinite(aggregated).all():
        raise MethodError(f"The method's `aggregate` must return {len(like)} finite weights.")
    return np.array(aggregated, np.float32)


def state(method: Method) -> dict[str, JsonValue]:
    try:
        saved = method.state.model_dump_json(warnings="error")
        return method.State.model_validate_json(saved).model_dump(mode="json")
    except ValueError as error:
        raise MethodError(
            "The method's state must hold what its State declares: plain lists and finite numbers."
        ) from error
