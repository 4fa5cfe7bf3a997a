"""A backbone's weights: the coordinator downloads them, and sites keep a copy by its hash."""

import hashlib
from pathlib import Path
from typing import Any

import safetensors.torch

from twopfl_flwr.config.schema import Model
from twopfl_flwr.data import cache
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.storage import write_whole


def create(backbone: str, pretrained: bool, sha256: str | None = None) -> Any:
    """timm's model without its head. With `sha256`, its weights are the federation's copy."""
    import timm

    name = backbone.removeprefix("timm/")
    if name not in timm.list_pretrained() and not timm.is_model_pretrained(name):
        raise TwopflError(
            f"timm has no pretrained model {name!r}. Set model.backbone to a name from "
            "timm.list_pretrained(), such as resnet18.a1_in1k."
        )
    if pretrained and not sha256:
        return _download(name)
    network = timm.create_model(name, pretrained=False, num_classes=0)
    if pretrained and sha256:
        network.load_state_dict(safetensors.torch.load(read(sha256)))
    return network


def publish(model: Model, expected: str | None = None) -> str:
    """At the coordinator: make the copy that sites are sent, and return its hash."""
    by_hand = _path(str(model.backbone).removeprefix("timm/"))
    downloaded = by_hand.with_suffix(".sha256")  # So that only the first run asks the hub.
    known = expected
    if not expected and downloaded.exists() and not by_hand.exists():
        known = downloaded.read_bytes().hex()
    if known and is_kept(known):
        return known
    state = create(str(model.backbone), pretrained=True).state_dict()
    content = safetensors.torch.save({name: t.clone().contiguous() for name, t in state.items()})
    keep(content, sha256 := hashlib.sha256(content).hexdigest())
    if expected not in (None, sha256):
        raise TwopflError(
            f"The weights of {model.backbone} are not those that the run began with. "
            f"Restore {_path(str(expected))}, or start a new run."
        )
    if not by_hand.exists():
        write_whole(downloaded, bytes.fromhex(sha256))
    return sha256


def keep(content: bytes, sha256: str) -> None:
    if hashlib.sha256(content).hexdigest() != sha256:
        raise TwopflError("The backbone that the coordinator sent does not have the job's hash.")
    with cache.cache_folder("backbone", sha256):  # For its lock.
        if not is_kept(sha256):
            write_whole(_path(sha256), content)


def is_kept(sha256: str) -> bool:
    try:
        read(sha256)
    except TwopflError:
        return False
    return True


def read(sha256: str) -> bytes:
    path = _path(sha256)
    if not path.is_file() or hashlib.sha256(content := path.read_bytes()).hexdigest() != sha256:
        raise TwopflError(f"The backbone {path} is missing or damaged. Resume the run to mend it.")
    return content


def _path(name: str) -> Path:
    return cache.home() / "backbones" / f"{name}.safetensors"


def _download(name: str) -> Any:
    import timm

    by_hand = _path(name)
    source = {"file": str(by_hand)} if by_hand.exists() else None
    try:
        return timm.create_model(
            name, pretrained=True, num_classes=0, pretrained_cfg_overlay=source
        )
    except Exception as error:  # The hub's client raises many kinds of error.
        fault = f"{by_hand} does not hold" if source else "Cannot download"
        raise TwopflError(
            f"{fault} the weights of {name} ({type(error).__name__}). On a machine that is online, "
            f"get https://huggingface.co/timm/{name}/resolve/main/model.safetensors, and save it "
            f"here as {by_hand}. Or set model=compact, which needs no download."
        ) from error
