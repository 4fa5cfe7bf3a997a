import subprocess
import sys

import pytest

from twopfl_flwr.config.compose import CONF_DIR, compose, split_words
from twopfl_flwr.errors import TwopflError

CUSTOM = {"model": "model.target=a.B", "method": "method.target=twopfl_flwr.methods.Supervised"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sede=1", "Unknown setting 'sede'. Did you mean 'seed'"),
        ("+protocol.client=3", "Did you mean 'protocol.clients'"),
        ("dataset=cifar", "Unknown dataset 'cifar'. Choose from: cifar10, cifar100, digits"),
        ("dataset=_base", "Unknown dataset"),
        ("seed", "Write key=value"),
        ("seed=0,1", "twopfl run -m"),
        ("seed=-1", "seed=-1 is not valid"),
        ("seed=true", "seed=True is not valid"),
        ("protocol.alpha=0", "protocol.alpha=0 is not valid"),
        ("protocol.alpha=nan", "finite"),
        ("protocol.clients=100000", "less than or equal to 10000"),
        ("protocol.mix=[0,0,1]", "no labels"),
        ("protocol.labels=2.5", "whole number"),
        ("rounds=[1,2]", "rounds"),
        ("rounds=[0,2,2]", "at least 1 in Phase 1"),
        ("threshold.range=[0.9,0.5]", "lowest,highest"),
        ("device=gpu", "auto, cpu, cuda"),
        ("dataset=files", "Set dataset.root"),
        ("dataset=mnist dataset.name=letters", "dataset=emnist"),
        ("threshold.value=0.8", "go together"),
        ("rounds.0=2", "Give rounds whole"),
        ("~seed", "^seed is missing"),
        ("recipe.epochs=1e308", "less than or equal"),
        ("method=fedavg method.phases.0.stages=[1]", "must cover stages"),
        ("method=custom", "goes with method.target"),
        ("method=custom method.target=os.system", "not a subclass of Method"),
        ("method=custom method.target=no.Such", "Cannot import no.Such"),
        ("method=sage +method.arguments.kapa=1", "no argument 'kapa'. It has: .*kappa"),
        ("method=sage +method.arguments.threshold=2", "method.arguments.threshold=2 is not valid"),
        ("+method.arguments.x=1", "has no arguments"),
        ("+recipe.removed={}", "Unknown setting"),
        ("seed=${nothing}", "nothing"),
    ],
)
def test_a_bad_setting_is_named(words, message):
    with pytest.raises(TwopflError, match=message):
        compose(words.split())


@pytest.mark.parametrize(
    "option",
    [
        f"{path.parent.name}={path.stem}"
        for path in sorted(CONF_DIR.glob("*/[!_]*.yaml"))
        if path.parent.name != "experiment"
    ],
)
def test_every_option_composes_under_its_own_name(option):
    group, name = option.split("=")
    chosen = getattr(
        compose([option, "dataset.root=/data", *[CUSTOM[group] for _ in {name} & {"custom"}]]),
        group,
    )
    assert (chosen.source if group == "dataset" else chosen.name) == name.replace("auto", "compact")


@pytest.mark.parametrize(
    ("dataset", "rounds", "phi", "mirrored"),
    [
        ("mnist", (10, 11, 5), (0.5, 0.9), False),
        ("fashion-mnist", (10, 7, 5), (0.5, 0.7), True),
        ("emnist", (10, 10, 8), (0.5, 0.9), False),
        ("medmnist dataset.name=bloodmnist", (10, 5, 7), (0.5, 0.9), True),
        ("medmnist dataset.name=organamnist", (10, 5, 7), (0.5, 0.9), False),
        ("files dataset.root=/mine.npz", (10, 7, 5), (0.5, 0.9), False),
    ],
)
def test_data_sets_bring_their_own_defaults(dataset, rounds, phi, mirrored):
    settings = compose(f"dataset={dataset}".split())
    assert (settings.rounds, settings.threshold.range) == (rounds, phi)
    assert settings.dataset.mirrored is mirrored


def test_a_line_of_overrides_may_hold_spaces():
    words = split_words(' rounds=[1, 2, 3]  out="/my runs/a" seed=4 ')
    settings = compose(words)
    assert (settings.rounds, settings.out, settings.seed) == ((1, 2, 3), "/my runs/a", 4)


def test_checking_settings_imports_no_slow_library():
    script = (
        "import sys, twopfl_flwr.cli, twopfl_flwr.engine.sweep;"
        "print(sorted({'torch', 'flwr', 'sklearn'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize("path", ["~/runs", "résultats (2)", "a b=c", "it's", "007", "C:\\runs\\"])
def test_a_path_needs_no_quotes_of_its_own(path):
    assert compose([f"out={path}"]).out == path
