"""What a node is, by its own config. The server has no say in any of it."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from flwr.app import Context, RecordDict

from twopfl_flwr.privacy.policy import Policy


@dataclass(frozen=True)
class Node:
    deployed: bool
    name: str | None
    data: Path | None
    results: Path  # Where a deployed site keeps final models.
    partition: tuple[int, int] | None  # Which one, of how many.
    device: str | None
    threads: int | None
    workers: int
    folder: Path | None = None  # A deployed site's own, with its keys. None in a simulation.
    policy: Policy = field(default_factory=Policy)
    state: RecordDict = field(default_factory=RecordDict)  # Flower keeps it between messages.

    @classmethod
    def of(cls, context: Context) -> "Node":
        return replace(
            cls.from_config(context.node_config, is_deployed(context)), state=context.state
        )

    @classmethod
    def from_config(cls, node_config: Mapping[str, object], deployed: bool) -> "Node":
        config = {key: str(value) for key, value in node_config.items()}
        partition = None
        if "partition-id" in config:
            partition = int(config["partition-id"]), int(config["num-partitions"])
        results = Path(config.get("results", "~/twopfl-runs")).expanduser()
        folder = Path(config.get("folder", results)) if deployed else None
        return cls(
            deployed=deployed,
            name=config.get("name"),
            data=Path(config["data"]).expanduser() if "data" in config else None,
            results=results,
            partition=partition,
            device=config.get("device"),
            threads=int(config["threads"]) if "threads" in config else None,
            workers=int(config.get("workers", 1)),
            folder=folder,
            policy=Policy.read(folder) if folder else Policy(),
        )


def is_deployed(context: Context) -> bool:
    """True unless this is plainly our own in-process Grid, or an actor of Flower's simulation."""
    config = context.node_config
    return "data" in config or not ("workers" in config or "ray" in sys.modules)
