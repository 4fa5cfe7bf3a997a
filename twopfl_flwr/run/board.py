"""Writes each round's figures for TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from twopfl_flwr.outcomes import RoundResult

_CURVES = {"accuracy", "held_out_accuracy", "threshold", "ldr", "seconds"}
_CURVES |= {"pseudo_label_ratio", "pseudo_label_accuracy"}


@contextmanager
def curves(folder: Path, first_round: int) -> Iterator[Callable[[RoundResult], None]]:
    from torch.utils.tensorboard import SummaryWriter

    # A resumed run replaces the points from its first round on.
    with SummaryWriter(str(folder), purge_step=first_round) as writer:

        def add(record: RoundResult) -> None:
            for name, value in record.model_dump(include=_CURVES, exclude_none=True).items():
                writer.add_scalar(name, value, record.round)
            writer.flush()

        yield add
