"""model=auto: the size of the images decides between the compact CNN and a pretrained backbone."""

from collections.abc import Set

from twopfl_flwr.config.schema import Model, Settings
from twopfl_flwr.errors import TwopflError

TINY = 64  # A backbone has little to work with in images up to this side, and is far slower.
BACKBONE_SIZE = 168  # At most, by default. Time grows faster than the pixels do.


def resolve(settings: Settings, customised: Set[str]) -> Settings:
    """Fill in the model and its image size, so that a run's settings say what it trains.

    `customised` names the model's settings that differ from those of model=pretrained.
    """
    if settings.init and not settings.model_reason:  # A saved run has one, and is settled.
        settings = _as_earlier(settings, customised)
    settings = _by_size(settings, bool(customised))
    if (labelling := settings.recipe.labelling).align is None:
        # Alignment takes the errors that a site's look causes for its class mix, and keeps them.
        labelling = labelling.but(align=settings.model.name != "pretrained")
    return settings.but(recipe=settings.recipe.but(labelling=labelling))


def _by_size(settings: Settings, is_customised: bool) -> Settings:
    model, dataset = settings.model, settings.dataset
    if model.name not in ("auto", "pretrained"):
        return settings
    side = dataset.size or _own_side(settings)
    if model.name == "auto" and (side or 0) <= TINY:
        if is_customised:
            raise TwopflError(
                "model=auto uses no backbone for images this small, or of unknown size. To set "
                "one's options, add model=pretrained, timm or timm-frozen."
            )
        reason = f"a small CNN from scratch suits images of up to {TINY} pixels a side"
        return settings.but(model=Model.model_validate({"name": "compact"}), model_reason=reason)
    if model.name == "auto":
        reason = f"a pretrained backbone suits images of over {TINY} pixels a side, as these are"
        settings = settings.but(model=model.but(name="pretrained"), model_reason=reason)
    size = dataset.size or (side and min(side, BACKBONE_SIZE))
    return settings.but(dataset=dataset.but(size=size))


def _own_side(settings: Settings) -> int | None:
    """None for a benchmark, for a deployment, and for data whose faults loading will report."""
    if not settings.dataset.is_own or settings.engine == "deployment":
        return None
    from twopfl_flwr.data.sources import typical_side

    return typical_side(settings.dataset)


def _as_earlier(settings: Settings, customised: Set[str]) -> Settings:
    """The model of `init`, for images of its shape. More of its blocks may now be tuned."""
    from twopfl_flwr.learning import earlier_model

    about = earlier_model.about(settings)
    earlier, given, dataset = about.model, settings.model, settings.dataset
    if earlier.name == "pretrained":
        # Blocks that were tuned must stay so, as the others are read from the backbone.
        blocks = max(earlier.tuned_blocks, given.tuned_blocks)
        earlier = earlier.but(tuned_blocks=blocks, block_rate=given.block_rate)
    stated = {"name", "backbone", "min_size", "target", "arguments"}
    if given.name == "auto":
        # Those two models come with a recipe, which only naming them brings in.
        stated = {"name"} if earlier.name.startswith("timm") else set()
        stated |= customised - ({"tuned_blocks"} if earlier.name == "pretrained" else set())
    if differing := [k for k in sorted(stated) if getattr(given, k) != getattr(earlier, k)]:
        words = (f"model.{key}={getattr(earlier, key)}" for key in differing)
        raise TwopflError(
            f"The model in {settings.init} has {', '.join(words).replace('.name=', '=')}. "
            "Set the same, to start from it."
        )
    height, width, channels = about.shape
    if dataset.is_own:
        size = dataset.size or (height if height == width else None)
        dataset = dataset.but(size=size, channels=dataset.channels or channels)
        if not settings.trains:
            dataset = dataset.but(classes=dataset.classes or about.classes)
    return settings.but(
        model=earlier.but(sha256=None), dataset=dataset, model_reason="init starts from it"
    )
