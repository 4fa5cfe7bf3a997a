"""What privacy.epsilon can be combined with, and what it turns off."""

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.errors import TwopflError

TURNED_OFF = (
    "Differential privacy trains the head by clipped, noisy gradients on true labels. It turns off "
    "site adaptation, pseudo-labels and their propagation, MixUp, augmentation, the class bias, "
    "calibration, scores during training, and the checks for unlike sites and unfamiliar images."
)


def resolve(settings: Settings) -> Settings:
    if not settings.is_private:
        return settings
    method, model = settings.method, settings.model
    needs = {
        "dataset=sites": settings.dataset.source == "sites",
        "model=pretrained": model.name == "pretrained",
        "model.tuned_blocks=0": not model.tuned_blocks,
        "method=2pfl, labels-only or ideal": method.name in ("2pfl", "labels-only", "ideal"),
        "init=null": not settings.init,
        "compare=false": not settings.compare,
        "patience=null": not settings.patience,
        "search=false": not settings.search,
        "no operating_point": not settings.operating_point.positive,
    }
    if unmet := [setting for setting, holds in needs.items() if not holds]:
        raise TwopflError(
            f"privacy.epsilon needs {' and '.join(unmet)}. Nothing else has a bound on what one "
            "image can change."
        )
    return settings.but(
        dataset=settings.dataset.but(adapt=False), recipe=settings.recipe.but(augment=False)
    )
