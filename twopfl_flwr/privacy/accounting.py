"""The accountant, and a site's record of what it has spent.

Every release is a Gaussian mechanism on all of a site's data, with no sampling. Such releases
compose exactly, as Gaussian differential privacy (Dong, Roth and Su, 2022): their costs μ² add up.
"""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import safetensors.numpy
from filelock import FileLock
from safetensors import SafetensorError

from twopfl_flwr.config.schema import Privacy
from twopfl_flwr.errors import DataChanged, TwopflError
from twopfl_flwr.names import digest
from twopfl_flwr.privacy.policy import Refusal
from twopfl_flwr.statistics import Statistics
from twopfl_flwr.storage import explained, write_whole

POLICY_DELTA = 1e-5  # max_epsilon is at this δ, so that a job cannot meet it with a larger one.
# No patient is in both parts, so a run costs only as much as the dearer one.
Part = Literal["training", "scoring"]
_SLACK = 1 + 1e-9


@cache
def budget(privacy: Privacy) -> float:
    """The cost that gives this ε and δ."""
    from opacus.accountants.analysis.gdp import delta_eps_mu
    from scipy.optimize import brentq

    mu = brentq(lambda mu: delta_eps_mu(eps=privacy.epsilon, mu=mu) - privacy.delta, 1e-4, 50)
    return float(mu**2 * (1 - 1e-7))


def epsilon(cost: float, delta: float) -> float:
    from opacus.accountants.analysis.gdp import delta_eps_mu, eps_from_mu

    if not cost or delta_eps_mu(eps=0, mu=cost**0.5) <= delta:
        return 0
    if delta_eps_mu(eps=500, mu=cost**0.5) > delta:  # Opacus looks no further.
        return float("inf")
    return float(eps_from_mu(mu=cost**0.5, delta=delta))


@dataclass(frozen=True)
class Ledger:
    """Holds each run's costs, and its noisy answers, so that a repeated question costs nothing."""

    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / "spent.json"

    def lock(self) -> FileLock:
        with explained(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "lock")

    def costs(self) -> dict[str, float]:
        """By run."""
        return {run: max(spent["costs"].values()) for run, spent in self._read().items()}

    def check(self, run: str | None, privacy: Privacy, most: float | None) -> None:
        """Refuses a run that would, by its end, take the site beyond an ε of `most`."""
        if most is None:
            return
        if privacy.epsilon is None:
            raise Refusal("max_epsilon", "The job does not set privacy.epsilon.")
        others = sum(cost for name, cost in self.costs().items() if name != run)
        if run and (total := epsilon(others + budget(privacy), POLICY_DELTA)) > most:
            raise Refusal("max_epsilon", f"It would bring ε to {total:.3g}, above {most:g}.")

    def answered(self, run: str, step: str) -> Statistics | None:
        try:
            return safetensors.numpy.load(self._answer(run, step).read_bytes())
        except (OSError, SafetensorError):
            return None  # A new answer is then paid for, if the budget allows.

    def spend(self, run: str, part: Part, cost: float, allowed: float, fingerprint: int) -> None:
        """It is on disk when this returns."""
        runs = self._read()
        spent = runs.setdefault(run, {"data": {"fingerprint": fingerprint}, "costs": {}})
        if spent["data"]["fingerprint"] != fingerprint:  # A patient may have changed parts.
            raise DataChanged("this site")
        spent["costs"] = costs = defaultdict(float, spent["costs"])
        costs[part] += cost
        if costs[part] > allowed * _SLACK:
            raise Refusal("max_epsilon", "The job asks for more than its own privacy.epsilon.")
        write_whole(self.path, json.dumps(runs, indent=1).encode(), 0o600)

    def keep(self, run: str, step: str, answer: Statistics) -> None:
        write_whole(self._answer(run, step), safetensors.numpy.save(answer), 0o600)

    def _answer(self, run: str, step: str) -> Path:
        return self.folder / run / f"{digest(step)}.safetensors"

    def _read(self) -> dict[str, dict[str, dict[str, float]]]:
        try:
            return dict(json.loads(self.path.read_bytes())) if self.path.exists() else {}
        except (OSError, TypeError, ValueError) as error:
            raise TwopflError(
                f"{self.path} is damaged. Restore it: it records the privacy budget spent."
            ) from error
