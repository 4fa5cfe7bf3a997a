"""A site's policy file, and refusals by its rules."""

from typing import get_args

import pytest

from tests.sites import Federation
from twopfl_flwr.client import handlers
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.messages import Failure
from twopfl_flwr.privacy.policy import Policy, Refusal, Rule


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("min_image = 5", "min_image is not among approve_every_job, min_images"),
        ("max_hours = -1", "max_hours: Input should be greater than 0"),
        ("share_scores = 'no'", "share_scores: Input should be a valid boolean"),
        ("max_epsilon = nan", "max_epsilon"),
        ("max_hours: 2", "line 1"),
    ],
)
def test_a_faulty_policy_is_never_taken_for_the_defaults(tmp_path, text, fault):
    assert Policy.read(tmp_path) == Policy()
    (tmp_path / "policy.toml").write_text(text)
    with pytest.raises(Refusal, match=f"policy.toml: .*{fault}"):
        Policy.read(tmp_path)


def test_every_rule_has_a_code_of_its_own():
    assert set(Policy.model_fields) <= set(get_args(Rule))
    for rule in get_args(Rule):
        assert Refusal.of(Refusal(rule).code).rule == rule
    assert not any(map(Refusal.of, Failure))


def test_a_refusal_names_its_rule_to_both_sides_and_sends_only_a_code(
    tmp_path, monkeypatch, capsys
):
    federation, describe = Federation(tmp_path), handlers.describe
    (tmp_path / "south/policy.toml").write_text("min_images = 500\nmax_epsilon = 3")

    def refuse(content, node):
        if node.policy.min_images:
            raise Refusal("min_images", "It has 45.")
        return describe(content, node)

    monkeypatch.setattr(handlers, "describe", refuse)
    with pytest.raises(TwopflError, match=r"south \(it refuses by rule min_images") as stop:
        federation.run("quorum=3", "grace=0", "wait=0.1")
    assert "45" not in str(stop.value)
    assert {r.error.reason for r in federation.replies if r.has_error()} == {None}
    assert "than the site allows. It has 45." in capsys.readouterr().out
