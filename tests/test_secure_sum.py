"""The masking protocol between real participants, without a run around it."""

import numpy as np
import pytest
from flwr.app import RecordDict
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.test_identity import federation
from twopfl_flwr import statistics
from twopfl_flwr.config.compose import compose
from twopfl_flwr.deploy.identity import Identity
from twopfl_flwr.errors import InvalidUpdate, MaskingError
from twopfl_flwr.flower_internals import primitives
from twopfl_flwr.messages import ADVERTISE, SHARE, UNMASK, Survey, to_record
from twopfl_flwr.privacy.policy import Refusal
from twopfl_flwr.privacy.secagg import masks
from twopfl_flwr.privacy.secagg.messages import MASKED, Advertise, Masking, Share, Unmask
from twopfl_flwr.privacy.secagg.server import SecureSum
from twopfl_flwr.privacy.secagg.site import Participant

QUESTION = Survey(settings=compose([]), run="run", subject="counts")
LAYOUT = {"x": (50,)}


class Sum:
    def __init__(self, folder, count, signers=None, insisting=""):
        self.names = [chr(ord("a") + number) for number in range(count)]
        self.sites = {
            n: Participant(RecordDict(), folder / n, (signers or {}).get(n), n in insisting)
            for n in self.names
        }
        rng = np.random.default_rng(count)
        self.values = {name: statistics.rounded(rng.normal(0, 100, 50)) for name in self.names}
        self.silent, self.revealed = {}, {}  # By site, the step at which it falls silent.
        self.server = SecureSum(QUESTION, LAYOUT, self.ask, lambda *_: pytest.fail("dropped"))

    def ask(self, kind, contents):
        request = {ADVERTISE: Advertise, SHARE: Share, UNMASK: Unmask}[kind]
        for name, content in contents.items():
            if self.silent.get(name) != kind:
                reply = getattr(self.sites[name], kind.partition(".")[2])(request.unpack(content))
                self.revealed[name] = reply
                yield name, reply.pack()

    def prepare(self):
        self.server.prepare({name: ["x"] for name in self.names})

    def mask(self, name):
        masking = Masking.model_validate_json(self.server.masking(name)["json"])
        return self.sites[name].mask("run", "counts", masking, {"x": self.values[name]})

    def finish(self):
        for name in self.server.sharers:
            if self.silent.get(name) != "input":
                self.server.add(name, RecordDict({MASKED: to_record(self.mask(name))}))
        return self.server.unmask()["x"]

    def run(self):
        self.prepare()
        return self.finish()


@settings(max_examples=12)
@given(
    st.integers(5, 18), st.lists(st.sampled_from([ADVERTISE, SHARE, "input", UNMASK]), max_size=2)
)
def test_the_sum_is_exact_whenever_sites_drop_out(tmp_path_factory, count, steps):
    one = Sum(tmp_path_factory.mktemp("sum"), count)
    one.silent = dict(zip(one.names, steps, strict=False))
    counted = [name for name in one.names if one.silent.get(name, UNMASK) == UNMASK]
    assert np.array_equal(one.run(), np.sum([one.values[name] for name in counted], 0))


def test_without_a_majority_nothing_is_unmasked(tmp_path):
    one = Sum(tmp_path, 4)
    one.silent = {"a": "input", "b": "input"}
    with pytest.raises(MaskingError, match="too few"):
        one.run()
    with pytest.raises(MaskingError, match="Too few"):
        one.sites["c"].unmask(Unmask(settings=QUESTION.settings, survivors=["c", "d"]))


def test_a_late_reply_stays_masked_though_the_server_has_its_pairwise_masks(tmp_path):
    one = Sum(tmp_path, 4)
    one.silent = {"a": "input"}
    one.prepare()
    late = one.mask("a")
    one.finish()
    key = primitives().combine([one.revealed[name].shares["a"] for name in "bcd"])
    pairwise = np.zeros_like(late)
    masks.add_pairwise(pairwise, "a", key, {n: one.server._ring[n].mask_key for n in "bcd"})
    assert np.abs(masks.decode(late - pairwise, LAYOUT)["x"] - one.values["a"]).min() > 1000
    with pytest.raises(MaskingError, match="no keys"):  # Nor can it ask for the other secret.
        one.sites["b"].unmask(Unmask(settings=QUESTION.settings, survivors=one.names))


def test_a_sum_is_taken_again_only_over_the_same_sites(tmp_path):
    total = Sum(tmp_path, 4).run()
    assert np.array_equal(Sum(tmp_path, 4).run(), total)

    without = Sum(tmp_path, 4)
    without.silent = {"a": ADVERTISE}
    without.prepare()
    assert (without.server.awaited, without.server.sharers) == (["a"], [])

    dropping = Sum(tmp_path, 4)
    dropping.silent = {"a": "input"}
    with pytest.raises(MaskingError, match="the gap would show one"):
        dropping.run()


def test_a_mask_is_used_once(tmp_path):
    one = Sum(tmp_path, 3)
    one.prepare()
    one.mask("a")
    with pytest.raises(MaskingError, match="no keys"):
        one.mask("a")


def test_sites_notice_keys_that_the_server_has_swapped(tmp_path):
    folder = federation(tmp_path / "server", *"abc")
    signers = {name: Identity.load(folder.invitation_of(name).path) for name in "abc"}
    Sum(tmp_path / "sound", 3, signers).run()
    one = Sum(tmp_path / "swapped", 3, signers)
    ask = one.ask

    def swapping(kind, contents):
        if kind == SHARE:
            request = Share.unpack(contents["a"])
            ring = [
                x.but(mask_key=masks.new_key()[1]) if x.name == "b" else x for x in request.ring
            ]
            contents = {"a": request.but(ring=ring).pack()}
        return ask(kind, contents)

    one.server = SecureSum(QUESTION, LAYOUT, swapping, None)
    with pytest.raises(MaskingError, match="gives as 'b'"):
        one.prepare()


def test_a_site_that_insists_is_never_one_of_two(tmp_path):
    with pytest.raises(Refusal, match="require_secure_aggregation"):
        Sum(tmp_path / "two", 2, insisting="a").run()
    one = Sum(tmp_path / "three", 3, insisting="a")
    one.silent = {"c": "input"}
    with pytest.raises(MaskingError, match="too few"):
        one.run()
    with pytest.raises(MaskingError, match="insists"):
        one.sites["b"].unmask(Unmask(settings=QUESTION.settings, survivors=["a", "b"]))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e12])
def test_what_would_wrap_around_is_not_masked(value):
    with pytest.raises(InvalidUpdate):
        masks.encode({"x": np.full(50, value)}, LAYOUT, 3)
