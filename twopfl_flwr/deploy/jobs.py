"""A job as the coordinator signs it, and as a site approves it."""

import hashlib
import json
from typing import TYPE_CHECKING, Any

from twopfl_flwr.config.schema import INTERNAL, OPERATIONAL, Frozen, MethodSettings, Sha256
from twopfl_flwr.deploy import credentials
from twopfl_flwr.deploy.code import Json, targets
from twopfl_flwr.privacy.audit import content_hash
from twopfl_flwr.privacy.policy import Refusal

if TYPE_CHECKING:
    from flwr.app import Message

SHORT_HASH = 32  # Hex digits that a person is shown, and must give: too many to find a collision.
_RECORD, _PURPOSE = "signature", "job"
_FILLED_IN = INTERNAL | {"channels"}  # By the server, once it knows the sites.


class Job(Frozen):
    code: Sha256
    settings: dict[str, Any]  # As the job began.

    def approval(self, every_job: bool) -> str:
        """The hash that a site approves: of the code, or of the code and the settings.

        A resumed job keeps its hash, and `out` tells a repeated one apart.
        """
        ignored = OPERATIONAL - {"out"}
        settings = {key: value for key, value in self.settings.items() if key not in ignored}
        content = [self.code, targets(self.settings), settings if every_job else None]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:SHORT_HASH]

    def covers(self, settings: Json, every_job: bool) -> bool:
        """Whether approving this job approves a message with these settings."""
        if not every_job:
            own = targets(self.settings)
            return all(own.get(section) == one for section, one in targets(settings).items())
        ignored = OPERATIONAL | {"compare"}
        if self.settings.get("compare") and _is_labels_only(settings):
            ignored |= {"method"}
        return _chosen(settings, ignored) == _chosen(self.settings, ignored)


class _Statement(Frozen):
    """What is signed. A federation has its own key, and a job its own run."""

    job: Job
    run: int
    node: int
    type: str
    content: Sha256

    @classmethod
    def of(cls, job: Job, message: "Message") -> "_Statement":
        about = message.metadata
        return cls(
            job=job,
            run=about.run_id,
            node=about.dst_node_id,
            type=about.message_type,
            content=content_hash(message.content),
        )


def sign(message: "Message", job: Job, private: bytes) -> None:
    """Add the coordinator's signature over the job, and over all that the message holds."""
    from flwr.app import ConfigRecord, RecordDict

    # A copy, as messages may share their content.
    message.content = RecordDict({k: v for k, v in message.content.items() if k != _RECORD})
    statement = _Statement.of(job, message).model_dump_json().encode()
    signature = credentials.sign(private, _PURPOSE, statement)
    message.content[_RECORD] = ConfigRecord({"statement": statement, "signature": signature})


def verify(message: "Message", public: str, run: int, node: int) -> Job:
    """Take the signature off the message, and return its job. Raises a `Refusal`."""
    try:
        record = message.content.config_records[_RECORD]
        statement, signature = record["statement"], record["signature"]
        del message.content[_RECORD]
        if (
            isinstance(statement, bytes)
            and isinstance(signature, bytes)
            and credentials.verify(public, _PURPOSE, statement, signature)
        ):
            signed = _Statement.model_validate_json(statement)
            if signed == _Statement.of(signed.job, message).but(run=run, node=node):
                return signed.job
    except (KeyError, ValueError):
        pass
    raise Refusal("signature")


def settings_in(message: "Message") -> Json:
    """Those of any `Request`, as plain JSON."""
    try:
        return dict(json.loads(str(message.content.config_records["body"]["json"]))["settings"])
    except (KeyError, TypeError, ValueError) as error:
        raise Refusal("signature", "It holds no settings.") from error


def _chosen(settings: Json, ignored: frozenset[str]) -> Json:
    return {
        name: {k: v for k, v in part.items() if k not in _FILLED_IN}
        if isinstance(part, dict)
        else part
        for name, part in settings.items()
        if name not in ignored
    }


def _is_labels_only(settings: Json) -> bool:
    try:
        return MethodSettings.model_validate(settings.get("method")).is_labels_only
    except ValueError:
        return False
