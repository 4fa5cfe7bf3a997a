"""What comes before the first round: the server's data, the clients, and what all must agree on."""

import logging
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Self

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import Grid

from twopfl_flwr.adaptation.class_mix import SUMS
from twopfl_flwr.adaptation.levels import LEVELS
from twopfl_flwr.adaptation.site import declare
from twopfl_flwr.config.compose import compose
from twopfl_flwr.config.private import TURNED_OFF
from twopfl_flwr.config.schema import ClientType, Settings
from twopfl_flwr.data.holdout import check_scorable
from twopfl_flwr.data.images import Dataset
from twopfl_flwr.data.scales import common_scale
from twopfl_flwr.data.sites import read_server
from twopfl_flwr.data.sources import server_data
from twopfl_flwr.errors import DataChanged, DataProblems, TwopflError, listing
from twopfl_flwr.evaluation import decision, likeness
from twopfl_flwr.learning import backbone_files, devices, earlier_model
from twopfl_flwr.learning.frozen import as_trained
from twopfl_flwr.learning.network import Network, initial_weights
from twopfl_flwr.messages import (
    SURVEY,
    Federation,
    Profile,
    Question,
    Subject,
    Survey,
    Weights,
    pack_reference,
    to_record,
)
from twopfl_flwr.privacy import releases
from twopfl_flwr.run.folder import new_name, with_absolute_paths
from twopfl_flwr.statistics import Declared
from twopfl_flwr.strategy import privacy
from twopfl_flwr.strategy.clients import ClientManager
from twopfl_flwr.strategy.deployed_clients import DeployedClientManager, Register
from twopfl_flwr.strategy.exchange import Errand, Exchange
from twopfl_flwr.strategy.sampling import fit_to_nodes, introduce
from twopfl_flwr.strategy.state import RunState, sum_of

log = logging.getLogger(__name__)


class Setup:
    """Call `gather`, then `agree`, then `build_model`."""

    state: RunState
    network: Network

    def __init__(
        self,
        grid: Grid,
        settings: Settings,
        register: Register = dict,
        resumed: RunState | None = None,
        is_finished: bool = False,
    ) -> None:
        privacy.check(settings)
        devices.prepare_thread(settings.threads)
        self._device = devices.select_devices(settings.device)[0]
        self._deployed, self._is_finished = settings.engine == "deployment", is_finished
        if settings.model_reason and not resumed:
            log.info("Chose model=%s, as %s", settings.model.name, settings.model_reason)
        if settings.model.frozen:
            sha256 = backbone_files.publish(settings.model, resumed.backbone if resumed else None)
            settings = settings.but(model=settings.model.but(sha256=sha256))
        self.settings, self._resumed = settings, resumed
        if resumed:
            self._adopt(resumed)
        # Loading before any client is asked makes the one download that they all then read.
        self.dataset = _load(self.settings)
        known, classes = resumed.sites if resumed else {}, len(self.dataset.classes)
        self.clients = (
            DeployedClientManager(grid, self.settings, known, classes, register, is_finished)
            if self._deployed
            else ClientManager(grid, self.settings, known)
        )
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    @classmethod
    def without_folder(cls, grid: Grid, words: Sequence[str]) -> Self:
        scratch = tempfile.TemporaryDirectory()  # For the memory of simulated clients.
        setup = cls(grid, with_absolute_paths(compose(words).but(out=scratch.name)))
        setup._scratch = scratch
        setup.gather()
        setup.agree()
        setup.build_model()
        return setup

    def gather(self) -> None:
        self.clients.gather()
        if not self._deployed:
            self.settings = fit_to_nodes(self.settings, len(self.clients.present))
        if self._resumed and not (self._deployed and self._is_finished):
            self._check_unchanged(self._resumed)

    def agree(self, name: str | None = None) -> None:
        """Refuses a federation that cannot train. `name` is the run's, if it has one already."""
        decision.check(self.settings.operating_point, self.dataset.classes)
        privacy.check(self.settings, len(self.clients.known))
        if self.settings.trains:
            introduce(self.clients.present, self.settings)
        if self.settings.is_private:
            log.info("%s", TURNED_OFF)
        clients = self.clients.known.values()
        if self._device.type == "cuda" and all(client.device == "cpu" for client in clients):
            log.warning(
                "This machine has a GPU, but Flower gave it to no client. "
                "Add client-resources-num-gpus=0.1 to --federation-config"
            )
        privacy.check_scores_leave(clients, bool(self.dataset.test))
        check_scorable(
            self.dataset, (c.scored_on + (not self.settings.trains) * c.labelled for c in clients)
        )
        if self.dataset.test is None and self.settings.trains:
            log.info("No test set: accuracy is measured on images that sites keep out of training")
        self._adopt(self._resumed or self._first_state(name or new_name(self.settings)))
        if self.settings.init and not self._resumed:
            earlier = earlier_model.about(self.settings)
            validates = bool(self.dataset.val) or any(client.validated_on for client in clients)
            earlier_model.check(self.settings, earlier, validates)
            self.state.expected_temperature = earlier.decision.temperature
        if self._deployed and self.dataset.scale:
            self.dataset = _load(self.settings)  # On the scale that the sites have now agreed.

    def build_model(self) -> None:
        settings, reference, shape = self.settings, self.state.reference, self.state.shape
        surveys = settings.trains and not self._resumed
        if settings.dataset.adapt and surveys:
            reference["levels"] = self._survey("levels", shape[2] * LEVELS).totals
        spec, self.dataset = as_trained(
            settings, self.dataset.with_channels(shape[2]), self._device
        )
        self.network = Network(spec, self._device)
        if self._resumed:
            return
        self.network.load(initial_weights(spec, settings.seed))
        if surveys and not settings.is_private:
            self._survey_features()
        if settings.hides_counts:
            self._survey_counts()
        if settings.is_private:
            self._centre_privately()
        if surveys:
            self._describe_labels()
        if settings.init:
            path = earlier_model.path_of(settings)
            earlier_model.load_into(self.network, self.state.classes, path)

    def _survey_features(self) -> None:
        """Standardises them, and leaves out the sites that hold another kind of picture."""
        settings, reference = self.settings, self.state.reference
        standardise = self.network.model.standardise
        width = len(standardise.mean) if standardise else 0
        if settings.dataset.source == "sites":
            survey = self._survey("appearance", likeness.width(settings.model, width))
            reference["appearance"] = survey.totals
        elif not standardise:
            return
        survey = self._survey("features", width)
        for name, own in survey.by_site.items():
            if own.get("likeness") == likeness.FOREIGN and not self.clients.known[name].labelled:
                log.warning("%s holds another kind of picture, so it is left out of training", name)
                self.clients.leave_out(name)
        if standardise:
            standardise.fit(totals := survey.totals)
            if settings.dataset.adapt:
                scale = standardise.scale.double().cpu().numpy()
                reference["features"] = {name: totals[name] for name in SUMS} | {"scale": scale}

    def _survey_counts(self) -> None:
        totals = self._survey("counts", 0).totals
        counts = {name: np.rint(total.clip(0)).astype(int) for name, total in totals.items()}
        self.state.repeats = counts["repeats"].item()
        self.state.counts = Federation(
            labels_by_class=counts["labels"].tolist(), unlabelled=counts["unlabelled"].item()
        )

    def _centre_privately(self) -> None:
        standardise, counts = self.network.model.standardise, self.federation()
        assert standardise
        total = self._survey("features", len(standardise.mean)).totals["sum"]
        noise = releases.spread("sum", self.settings) ** 2 * len(self.clients.present) * len(total)
        # Shrunk by James and Stein's rule, or a mean that is mostly noise would do harm.
        kept = max(1 - noise / float(total @ total), 0)
        standardise.centre(kept * total / max(counts.labelled + counts.unlabelled, 1))

    def _describe_labels(self) -> None:
        settings, counts = self.settings, self.state.all_counts
        about = "About " * settings.is_private
        log.info(
            "%s%s images labelled, %s not", about, f"{counts.labelled:,}", f"{counts.unlabelled:,}"
        )
        labels = self.federation(settings.method.first_types).labels_by_class
        missing = [repr(name) for name, n in zip(self.state.classes, labels, strict=True) if not n]
        if missing and not settings.is_private:
            log.warning(
                "No client that trains has a label for class %s, so the model cannot learn it",
                ", ".join(missing),
            )

    def federation(self, types: Collection[ClientType] = ()) -> Federation:
        """Of the clients of these types, or else of all that train."""
        known, types = self.clients.known.values(), types or self.settings.method.types
        used = [client for client in known if client.takes_part(types)]
        return self.state.counts or sum_of(used, len(self.state.classes))

    def ask(
        self,
        kind: str,
        body: Question,
        declare: Callable[[Profile], Declared],
        arrays: dict[str, ArrayRecord] | None = None,
    ) -> Exchange:
        """Sums outside a round. It asks again, as a round does, until enough clients answer."""
        clients, trains = self.clients, isinstance(body, Survey) and self.settings.trains

        def attachments(node: int) -> dict[str, ArrayRecord]:
            return (arrays or {}) | self.attachments(node)

        while True:
            clients.await_quorum(self.settings.method.first_types if trains else ("III",))
            errands = {
                node: Errand(kind, body.but(statistics=declare(client)), partial(attachments, node))
                for node, client in clients.present.items()
            }
            exchange = Exchange(clients, errands, needs_labels=trains)
            deque(exchange.read(clients.send(exchange.messages)), maxlen=0)
            if exchange.awaited and isinstance(body, Survey):
                raise TwopflError(
                    f"To go on without {listing(exchange.awaited)} would expose their sums. Start "
                    "them and resume, or start a new run in another out=."
                )
            if exchange.stands(self.state.rounds + 1):
                return exchange

    def weights(self, resumed: Weights | None) -> Weights:
        """Those to start from. The network completes a format 1 checkpoint of a custom model."""
        if resumed is not None:
            self.network.load(resumed)
        return self.network.weights()

    def attachments(self, node: int) -> dict[str, ArrayRecord]:
        """What goes with a message: the reference, and the backbone if the node lacks it.

        A deployed site that fails to keep it is asked for its profile again, and so gets it again.
        """
        records, client = pack_reference(self.state.reference), self.clients.present[node]
        if client.lacks_backbone and (sha256 := self.settings.model.sha256):
            content = np.frombuffer(backbone_files.read(sha256), np.uint8)
            records["backbone"] = to_record(content)
            self.clients.present[node] = client.but(lacks_backbone=False)
            log.info("Sending the backbone to %s: %.0f MB", client.name, len(content) / 1e6)
        return records

    def _survey(self, subject: Subject, width: int) -> Exchange:
        body = Survey(settings=self.settings, run=self.state.name, subject=subject)
        return self.ask(SURVEY, body, lambda client: declare(self.settings, subject, client, width))

    def _adopt(self, state: RunState) -> None:
        """The settings carry what the run has fixed for all its sites to them."""
        self.state, dataset = state, self.settings.dataset.but(format_1=state.format_1)
        if self._deployed and dataset.is_own:  # Simulated sites work these out alike.
            dataset = dataset.but(channels=state.shape[2], common_scale=state.common_scale)
        self.settings = self.settings.but(dataset=dataset)

    def _check_unchanged(self, state: RunState) -> None:
        """The client manager has compared each client's own data."""
        dataset, present = self.dataset, {client.name for client in self.clients.present.values()}
        if not self._deployed and (gone := state.sites.keys() - present):
            raise DataChanged(min(gone))
        before = state.classes, state.shape[:2], state.fingerprint or dataset.fingerprint
        if before != (dataset.classes, dataset.train.images.shape[:2], dataset.fingerprint):
            raise DataChanged("the test set" if dataset.test else "the federation")

    def _first_state(self, name: str) -> RunState:
        sites, (height, width, _) = self.clients.known, self.dataset.train.images.shape
        channels = self.settings.dataset.channels or max(site.channels for site in sites.values())
        state = RunState(
            name=name,
            classes=self.dataset.classes,
            shape=(height, width, channels),
            sites={},
            fingerprint=self.dataset.fingerprint,
            backbone=self.settings.model.sha256,
            common_scale=common_scale(site.scale for site in sites.values()),
        )
        for site in sites.values():
            if site.scale and (misfit := site.scale.misfit(state.common_scale)):
                raise DataProblems(site.name, [misfit])
        state.sites = sites  # Shared, so that a site which joins late is saved too.
        return state


def _load(settings: Settings) -> Dataset:
    if settings.engine == "deployment" and settings.dataset.is_own:
        dataset = read_server(settings.dataset)
    else:
        dataset = server_data(settings.dataset, settings.search)
    if settings.class_shares and len(settings.class_shares) != len(dataset.classes):
        raise TwopflError(
            f"class_shares has {len(settings.class_shares)} numbers. Give one for each class: "
            f"{', '.join(dataset.classes)}."
        )
    return dataset
