"""What the federation holds, from its clients' profiles."""

from collections.abc import Collection

import numpy as np

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.messages import Profile
from twopfl_flwr.strategy.averaging import label_worth
from twopfl_flwr.strategy.unmixing import witnesses


class Census:
    """Only clients of the types that the method uses count, but LDR is a share of all images."""

    def __init__(self, settings: Settings, clients: Collection[Profile]) -> None:
        self.types = {kind for phase in settings.method.phases for kind in phase.types}
        self._used = used = [client for client in clients if client.type in self.types]
        self.labelled = sum(client.labelled for client in used)
        self._unlabelled = sum(client.unlabelled for client in used)
        self._images = sum(client.labelled + client.unlabelled for client in clients)
        self.labels_by_class: list[int] = np.sum([c.labels_by_class for c in used], 0).tolist()
        counts = np.add(self.labels_by_class, 1)
        by_class = settings.recipe.weighting == "classes"
        self._rarity = counts.mean() / counts if by_class else np.ones(len(counts))
        self.witnesses = witnesses(used, len(counts))
        self.worth = label_worth(settings.recipe.label_share, self.labelled, self._unlabelled)

    def label_mass(self, client: Profile) -> float:
        """What one of this client's labels weighs in the average, in pseudo-labels."""
        return self.worth * float(self._rarity @ client.labels_by_class) / max(client.labelled, 1)

    def hold_most_of_every_class(self, names: Collection[str]) -> bool:
        held = np.sum([client.labels_by_class for client in self._used if client.name in names], 0)
        return bool((2 * held >= np.array(self.labels_by_class)).all())

    def ldr(self, pseudo_label_ratio: float) -> float:
        return (self.labelled + pseudo_label_ratio * self._unlabelled) / self._images
