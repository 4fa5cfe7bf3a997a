"""model-card.md: what a model is, what it was trained on, and how far it can be trusted."""

import hashlib

from twopfl_flwr.config.schema import Model, Settings
from twopfl_flwr.layout import MODEL
from twopfl_flwr.outcomes import RunResult
from twopfl_flwr.report import evidence, score_tables
from twopfl_flwr.report.tables import Table, as_markdown

_LIMITS = (
    "The scores hold for images like those that were scored. Measure the model again at a new "
    "site, or after a change of scanner.",
    "Predictive values change with how common each class is.",
    "It always chooses one of its classes. An image that is not marked unfamiliar may still be "
    "of none of them.",
    "Its probabilities may be off, above all at sites that had no validation labels.",
    "It is not a medical device.",
)


def write(
    settings: Settings, result: RunResult, shape: tuple[int, int, int], for_site: str | None = None
) -> str:
    """A site's card has the federation's totals, and no other site's own figures."""
    height, width, channels = shape
    warnings, others = result.warnings, [site for site in result.sites if site.name != for_site]
    if for_site:
        warnings = [w for w in warnings if not any(w in site.warnings for site in others)]
        result = result.but(sites=[site for site in result.sites if site not in others])
    is_named, is_scored = settings.dataset.source == "sites", bool(evidence.score(result))
    preparation = (
        f"Images are resized to {width}×{height}, without cropping, and read as "
        f"{'grey' if channels == 1 else 'RGB'}. Deep images go through their own window, or else "
        "the scale in the model's file."
    )
    if settings.dataset.adapt:
        preparation += " With --site, they are then adapted to that site's look."
    model = [
        f"Classes: {', '.join(result.classes)}.",
        _architecture(settings.model),
        preparation,
        f"Logits are divided by a temperature of {result.decision.temperature:.2f}.",
        result.decision.operating_point or "An image gets its most probable class.",
    ]
    rounds = sum(phase.rounds for phase in result.phases)
    training = [
        f"method={settings.method.label}, recipe={settings.recipe.name}, seed={settings.seed}, "
        f"{rounds} rounds, on dataset={settings.dataset.source}."
        if settings.trains
        else "This run only scored an earlier model, whose own card tells of its training.",
        *["It started from an earlier model."] * bool(settings.init and settings.trains),
    ]
    versions = [f"{name}: {version}" for name, version in result.environment.items()]
    versions += [f"Fingerprint of the data: {result.fingerprint}"] * bool(result.fingerprint)
    versions += [f"SHA-256 of the backbone: {settings.model.sha256}"] * bool(settings.model.sha256)
    blocks = [
        "# Model card",
        as_markdown(" ".join([result.headline, *(result.caveats if is_scored else ())])),
        *(f"> **Warning.** {as_markdown(warning)}" for warning in warnings),
        _table(score_tables.by_site(result) if is_named else None),
        _table(score_tables.overall(result) if is_scored else None),
        _table(score_tables.by_class(result.by_class)),
        _table(score_tables.comparison(result)),
        _section("The model", model),
        _section("Training", training),
        _table(_data(result, is_named)),
        _section("Privacy", result.privacy.sentences),
        _section("Limits", list(_LIMITS)),
        _section("Versions and hashes", versions),
    ]
    return "\n\n".join(filter(None, blocks))


def with_hash(card: str, model: bytes) -> bytes:
    """Each copy of the model has its own."""
    line = f"- SHA-256 of {MODEL}: {hashlib.sha256(model).hexdigest()}"
    return f"{card}\n{line}\n".encode(errors="replace")


def _architecture(model: Model) -> str:
    if not model.backbone:
        return f"Network: {model.target or model.name}, without a pretrained backbone."
    import timm

    weights = timm.get_pretrained_cfg(model.backbone.removeprefix("timm/"))
    licence = (weights and weights.license) or "not stated; see where it was published"
    return f"Network: model={model.name}, on timm's {model.backbone}. Its licence: {licence}."


def _data(result: RunResult, by_site: bool) -> Table:
    holders = [(site.name, site.labels_by_class, site.unlabelled) for site in result.sites]
    masked = [None] * len(result.classes)
    rows = [
        [name, *map(score_tables.count, [*(labels or masked), unlabelled])]
        for name, labels, unlabelled in [
            *holders * by_site,
            ("All sites", result.labels_by_class, result.unlabelled),
        ]
    ]
    return Table("data", "Images by label", ["Site", *result.classes, "No label"], rows)


def _section(title: str, lines: list[str]) -> str:
    items = "\n".join(f"- {as_markdown(line)}" for line in lines)
    return items and f"## {title}\n\n{items}"


def _table(table: Table | None) -> str:
    return f"## {table.title}\n\n{table.markdown().rstrip()}" if table and table.rows else ""
