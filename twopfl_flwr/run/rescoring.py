"""rounds=[0,0,0]: the sites score the model of `init`, and nothing is trained."""

from pathlib import Path

from twopfl_flwr.config import saved
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.layout import CHECKPOINT, CONFIG
from twopfl_flwr.learning import earlier_model, model_file
from twopfl_flwr.messages import FAMILIARITY
from twopfl_flwr.names import canonical
from twopfl_flwr.outcomes import RunResult
from twopfl_flwr.run import checkpoint
from twopfl_flwr.run.folder import RunFolder
from twopfl_flwr.run.recorder import Recorder
from twopfl_flwr.strategy.assessment import assess
from twopfl_flwr.strategy.setup import Setup


def rescore(setup: Setup, folder: RunFolder, started: float) -> RunResult:
    state, path = setup.state, earlier_model.path_of(setup.settings)
    about, tensors = model_file.read_tensors(path)
    if set(map(canonical, about.classes)) != set(map(canonical, state.classes)):
        raise TwopflError(
            f"The model's classes are {listing(about.classes)}. Set dataset.classes to those."
        )
    trained_at = _adopt_run(setup, path.parent) if (path.parent / CHECKPOINT).exists() else None
    state.decision, familiarity = model_file.take_usage(about, tensors)
    state.reference |= {FAMILIARITY: familiarity} if familiarity else {}
    setup.build_model()
    recorder = Recorder(folder, setup, [], started)
    assessment = assess(setup, setup.network.weights(), trained_at=trained_at)
    recorder.save_model()
    return recorder.finish(recorder.result(assessment, None, []))


def _adopt_run(setup: Setup, run: Path) -> list[str] | None:
    """Sites adapt as in that run. Returns those that trained, if that is known."""
    earlier, settings = checkpoint.read(run / CHECKPOINT)[0], saved.read(run / CONFIG)
    # Its sums by class are in the order of its classes, which does not matter to a mix of them.
    setup.state.reference = earlier.reference
    if settings.init or settings.dataset.source != "sites":
        return None
    fingerprints = {site.fingerprint for site in earlier.sites.values()}
    sites = setup.state.sites.values()
    return [s.name for s in sites if s.name in earlier.sites or s.fingerprint in fingerprints]
