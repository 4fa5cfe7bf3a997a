"""Places the lines between classes from unlabelled images, without assuming any class shares.

If sites hold the same classes in different mixes, an image says nothing about its site beyond what
its class says. So the truer a model's classes, the better they tell sites apart, and its logits are
shifted to where they do that best.
"""

from collections.abc import Collection

import numpy as np

from twopfl_flwr.messages import Contests, Profile
from twopfl_flwr.strategy.rarity import Floats, upheld_shift

_FEWEST_IMAGES = 100  # A smaller site's counts say little, and hide little.
# With fewer sites or classes, a difference in look can pass for one in class mix.
_FEWEST_SITES, _FEWEST_CLASSES = 5, 3
_QUORUM = 0.75  # Of the sites asked. Fewer would replace a good shift with a rough one.
# The cost of a squared shift: so much in all, and so much more for each image.
_PENALTY, _PENALTY_AN_IMAGE = 2, 1e-4
_PRIOR_IMAGES = 0.1  # Of each class at each site.
_ITERATIONS = 200
# Sites whose images look different would have a class bent into a detector of that look. So the
# shift fades out as what class mixes leave unexplained grows, over this share of what they explain.
_DOUBT = (0.025, 0.05)
_BANDS = (3, 5)  # Leads are judged in three bands, which start at 0 and at these.


def witnesses(clients: Collection[Profile], classes: int) -> set[str]:
    """The sites to ask for their contests."""
    sizes = {c.name: c.unlabelled for c in clients if c.unlabelled >= _FEWEST_IMAGES}
    if len(sizes) < _FEWEST_SITES or classes < _FEWEST_CLASSES:
        return set()
    # With too few images for its numbers, a fit would be slow, and then not trusted.
    explicable = sum(sizes.values()) * np.log(min(len(sizes), classes))
    return set(sizes) if _chance_gain(len(sizes), classes) < _DOUBT[1] * explicable else set()


def _chance_gain(sites: int, classes: int) -> float:
    """By chance alone, each fitted number gains half a nat."""
    return (sites - 1) * (classes - 1) / 2


def unmix(
    shift: list[float] | None, sites: Collection[Contests], asked: int, labels: list[int]
) -> list[float] | None:
    """The next shift, from the contests that a model with this `shift` has judged."""
    if len(sites) < max(_FEWEST_SITES, _QUORUM * asked):
        return shift
    from scipy.optimize import minimize

    mixture = _Mixture(sites, np.array(shift or np.zeros(len(labels))))
    best = minimize(
        mixture.loss, mixture.start(), jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS}
    ).x
    trust = np.interp(mixture.doubt(best), _DOUBT, (1, 0))
    shift = (trust * best[1 : 1 + len(labels)]).round(3).tolist()
    return upheld_shift(shift, mixture.wins, labels) if trust else None


class _Mixture:
    """The chance of an image's site, given the two classes that contest it and the winner's lead.

    Its parameters are the log of the model's sharpness, the shift, and for each class the logits
    of the sites that it is found at.
    """

    def __init__(self, sites: Collection[Contests], shift: Floats) -> None:
        winner, rival, self._lead, self._images = np.concatenate(list(sites)).T
        self._site = np.repeat(np.arange(len(sites)), [len(rows) for rows in sites])
        self._pair, self._shift = np.stack([winner, rival]), shift
        self._shape = (len(sites), len(shift))
        self.wins = np.bincount(winner, self._images, len(shift)).astype(float)

    def start(self) -> Floats:
        homes = np.log(self._by_site(self._images * np.array([[0.9], [0.1]])) + 1)
        return np.concatenate([[0], self._shift, homes.ravel()])

    def loss(self, parameters: Floats) -> tuple[float, Floats]:
        """The penalised negative log-likelihood for an image, and its gradient."""
        odds, chances, homes = self._read(parameters)
        joint, total = chances * homes[self._site, self._pair], self._images.sum()
        likelihood = joint.sum(0)
        found = self._by_site(self._images * joint / likelihood) + _PRIOR_IMAGES
        pull = self._images * (joint[0] / likelihood - chances[0])
        moves = self._by_site(np.exp(parameters[0]) * np.stack([pull, -pull])).sum(0)
        penalised = parameters[: 1 + len(moves)]
        penalty = _PENALTY + _PENALTY_AN_IMAGE * total
        gain = self._images @ np.log(likelihood) + _PRIOR_IMAGES * np.log(homes).sum()
        gradient = np.concatenate([[pull @ odds], moves, (found - homes * found.sum(0)).ravel()])
        gradient[: len(penalised)] -= 2 * penalty * penalised
        return (penalty * penalised @ penalised - gain) / total, -gradient / total

    def doubt(self, parameters: Floats) -> float:
        """What sets the sites apart but is chance or is not class mix, over what is class mix."""
        _, chances, homes = self._read(parameters)
        (sites, classes), sizes = self._shape, np.bincount(self._site, self._images)
        likelihood = (chances * homes[self._site, self._pair]).sum(0)
        explained = self._images @ np.log(likelihood * sizes.sum() / sizes[self._site])

        bands = len(_BANDS) + 1
        group = self._pair[0] * bands + np.digitize(self._lead, _BANDS)
        seen, members = np.zeros((classes * bands, sites)), np.zeros((classes * bands, classes))
        np.add.at(seen, (group, self._site), self._images)
        np.add.at(members, (group, self._pair), self._images * chances)
        expected, occurs = members @ homes.T, seen > 0
        misfit = float(seen[occurs] @ np.log(seen[occurs] / expected[occurs]))
        # By chance alone, each cell beyond the fitted numbers loses half a nat.
        spare = max(0, int((expected > 0.5).sum()) - classes * (sites + bands - 1))
        unexplained = max(0, misfit - spare / 2) + _chance_gain(sites, classes)
        return float(unexplained / max(explained, 1e-9))

    def _read(self, parameters: Floats) -> tuple[Floats, Floats, Floats]:
        """The winners' log odds, both contestants' chances, and where each class is found."""
        sharpness, shift, homes = np.split(parameters, [1, 1 + len(self._shift)])
        winner, rival = (shift - self._shift)[self._pair]
        odds = np.exp(sharpness) * (self._lead + winner - rival)
        homes = homes.reshape(self._shape)
        homes = np.exp(homes - np.logaddexp.reduce(homes, 0))
        return odds, np.exp(-np.logaddexp(0, [-odds, odds])), homes

    def _by_site(self, weights: Floats) -> Floats:
        """Add up a weight for each of the two contestants, by site and class."""
        sites, classes = self._shape
        cells = (self._site * classes + self._pair).ravel()
        sums = np.bincount(cells, weights.ravel(), sites * classes)
        return np.asarray(sums.reshape(self._shape), np.float64)
