"""A site's policy, which overrides any job, and the refusals that name its rules."""

import tomllib
from pathlib import Path
from typing import Literal, Self

from pydantic import ConfigDict, ValidationError

from twopfl_flwr.config.schema import Amount, Count, Frozen, PositiveAmount
from twopfl_flwr.errors import TwopflError

POLICY = "policy.toml"
FEWEST = 3  # In a masked sum. Of two sites, each could take its own part away and see the other's.
Rule = Literal[
    "signature",
    "code",
    "approve_code",
    "approve_every_job",
    "policy",
    "max_hours",
    "max_disk_gb",
    "min_images",
    "require_secure_aggregation",
    "max_epsilon",
    "share_scores",
]
# Each rule's error code, which releases must agree on, and its meaning for either side.
_RULES: dict[Rule, tuple[int, str]] = {
    "signature": (120, "the message is not signed for this job by the site's coordinator"),
    "code": (121, "the job's bundle does not hold the code that was signed"),
    "approve_code": (122, "the job's code is not the site's own, and awaits its approval"),
    "approve_every_job": (123, "the job awaits the site's approval"),
    "policy": (124, f"the site's {POLICY} cannot be read"),
    "max_hours": (125, "the job has used up the time that the site allows"),
    "max_disk_gb": (126, "the site's folder has outgrown the space that it allows"),
    "min_images": (127, "a count would rest on fewer images than the site allows"),
    "require_secure_aggregation": (128, "the reply would not be masked"),
    "max_epsilon": (129, "the job would exceed the site's privacy budget"),
    "share_scores": (130, "the site does not share its own scores"),
}


class Refusal(TwopflError):
    """Raise it anywhere in a handler. Only `code` leaves the site; `detail` stays in its log."""

    def __init__(self, rule: Rule, detail: str = "") -> None:
        self.rule, (self.code, meaning) = rule, _RULES[rule]
        self.reason = f"rule {rule}: {meaning}"
        super().__init__(f"Refused by {self.reason}. {detail}".rstrip())

    @classmethod
    def of(cls, code: int) -> Self | None:
        """The refusal that an error reply stands for, if any."""
        return next((cls(rule) for rule, (known, _) in _RULES.items() if known == code), None)


class Policy(Frozen):
    model_config = ConfigDict(strict=True)

    approve_every_job: bool = False
    min_images: Count = 0  # Behind any count that is released.
    require_secure_aggregation: bool = False
    max_epsilon: Amount | None = None  # Over all jobs.
    share_scores: bool = True
    max_hours: PositiveAmount | None = None  # Of work on one job.
    max_disk_gb: PositiveAmount | None = None  # In the site's folder.

    @classmethod
    def read(cls, folder: Path) -> Self:
        """A site without the file has the defaults. One with a faulty file refuses everything."""
        path = folder / POLICY
        if not (path.exists() or path.is_symlink()):
            return cls()
        try:
            return cls.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except ValidationError as error:
            problem = error.errors()[0]
            fault = f"{problem['loc'][0]}: {problem['msg']}"
            if problem["type"] == "extra_forbidden":
                fault = f"{problem['loc'][0]} is not among {', '.join(cls.model_fields)}"
            raise Refusal("policy", f"Correct {path}: {fault}.") from error
        except (OSError, ValueError) as error:
            raise Refusal("policy", f"Correct {path}: {error}.") from error
