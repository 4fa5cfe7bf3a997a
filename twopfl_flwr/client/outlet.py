"""The one way out for what a site has measured: checked, then noised, then masked."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, RecordDict
from numpy.typing import ArrayLike

from twopfl_flwr import statistics
from twopfl_flwr.client.memory import contiguous
from twopfl_flwr.client.node import Node
from twopfl_flwr.client.simulation import partition_name
from twopfl_flwr.config import private
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.errors import MaskingError, MethodError
from twopfl_flwr.layout import MEMORY, PRIVACY
from twopfl_flwr.messages import Question, Weights, to_record
from twopfl_flwr.names import as_number
from twopfl_flwr.privacy import accounting, releases
from twopfl_flwr.privacy.accounting import Ledger
from twopfl_flwr.privacy.policy import Refusal
from twopfl_flwr.privacy.secagg.masks import UPDATE
from twopfl_flwr.privacy.secagg.messages import MASKED, MASKING, UPDATES, Masking
from twopfl_flwr.privacy.secagg.site import Participant
from twopfl_flwr.statistics import Statistics


def admit(settings: Settings, node: Node, run: str | None = None) -> None:
    """Refuses a job that the site's policy does not allow."""
    if private.resolve(settings) != settings:
        raise Refusal("max_epsilon", "The job's settings do not go with privacy.epsilon.")
    if node.policy.require_secure_aggregation and not settings.masks:
        raise Refusal("require_secure_aggregation", "The job has it turned off.")
    Ledger(_folder(settings, node)).check(run, settings.privacy, node.policy.max_epsilon)


def participant(settings: Settings, node: Node) -> Participant:
    from twopfl_flwr.deploy.identity import Identity

    signer = Identity.load(node.folder) if node.folder else None
    insists = node.policy.require_secure_aggregation
    return Participant(node.state, _folder(settings, node), signer, insists)


def noised(
    question: Question, node: Node, fingerprint: int, measure: Callable[[], Statistics]
) -> Statistics:
    """A question that was answered before gets the same answer."""
    settings, ledger = question.settings, Ledger(_folder(question.settings, node))
    if question.statistics.keys() - releases.RELEASES.keys():
        raise Refusal("max_epsilon", "The job asks for a sum that has no bound.")
    with ledger.lock():
        if (answer := ledger.answered(question.run, question.step)) is not None:
            return answer
        answer, allowed = {}, accounting.budget(settings.privacy)
        # Under another split, a patient could be in both parts of the budget.
        split = as_number(f"{fingerprint} {settings.recipe.hold_out}")
        for name, values in measure().items():
            part, cost = releases.RELEASES[name].part, releases.cost(name, settings)
            ledger.spend(question.run, part, cost, allowed, split)
            noisy = values + releases.spread(name, settings) * releases.noise(values.shape)
            answer[name] = statistics.rounded(noisy)
        ledger.keep(question.run, question.step, answer)
    return answer


def reply(
    question: Question,
    content: RecordDict,
    node: Node,
    values: Mapping[str, ArrayLike],
    weights: Weights | None = None,
) -> RecordDict:
    """Nothing leaves that the message did not declare."""
    try:
        checked = statistics.checked(contiguous(values), question.statistics)
    except ValueError as error:
        hook = "`weight_limit`" if str(error).startswith("weight ") else "`statistics`"
        raise MethodError(f"The method's {error}. Mend it, or the method's {hook}.") from error
    checked = {name: statistics.rounded(array) for name, array in checked.items()}
    hidden = {name: checked.pop(name) for name in question.masked & checked.keys()}
    records = RecordDict({"statistics": statistics.pack(checked)})
    if not question.masked:
        if weights is not None:
            records["weights"] = to_record(weights)
        return records
    if MASKING not in content:
        raise MaskingError("The question has come without the other sites' shares.")
    if any(hidden[name].any() for name in UPDATES & hidden.keys()):
        records["trained"] = ConfigRecord()
    if weights is not None:
        hidden[UPDATE] = np.multiply(weights, float(hidden["weight"]), dtype=np.float64)
    masking = Masking.model_validate_json(str(content.config_records[MASKING]["json"]))
    vector = participant(question.settings, node).mask(question.run, question.step, masking, hidden)
    records[MASKED] = to_record(vector)
    return records


def _folder(settings: Settings, node: Node) -> Path:
    """For what a site must not forget: the budget that it has spent, and the sums unmasked."""
    if node.deployed or not node.partition:
        return (node.folder or node.results) / PRIVACY
    return Path(str(settings.out), MEMORY, PRIVACY, partition_name(node.partition[0]))
