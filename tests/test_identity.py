"""Sites check one another's signatures by the issuer's certificates."""

import json
import shutil

import pytest

from twopfl_flwr.deploy.folders import Address, ServerFolder
from twopfl_flwr.deploy.identity import Identity
from twopfl_flwr.errors import TwopflError


def federation(path, *names):
    folder = ServerFolder(path)
    folder.create(Address.parse("localhost"))
    for name in names:
        folder.add(name, None)
    return folder


def test_a_signature_holds_for_one_site_purpose_content_and_federation(tmp_path):
    ours, theirs = federation(tmp_path / "ours", "a", "b"), federation(tmp_path / "theirs", "b")
    a, b = (Identity.load(ours.invitation_of(name).path) for name in "ab")
    stranger = Identity.load(theirs.invitation_of("b").path)
    signature = b.sign("keys", b"content")
    assert a.verify("b", b.certificate, "keys", b"content", signature)

    renamed = json.dumps(json.loads(b.certificate) | {"name": "a"})
    for name, certificate, purpose, content, signed in [
        ("a", b.certificate, "keys", b"content", signature),
        ("a", renamed, "keys", b"content", signature),
        ("b", b.certificate, "shares", b"content", signature),
        ("b", b.certificate, "keys", b"other", signature),
        ("b", b.certificate, "keys", b"content", a.sign("keys", b"content")),
        ("b", b.certificate, "keys", b"content", b""),
        ("b", "{", "keys", b"content", signature),
        ("b", stranger.certificate, "keys", b"content", stranger.sign("keys", b"content")),
    ]:
        assert not a.verify(name, certificate, purpose, content, signed)


def test_only_adding_a_site_needs_the_issuers_key(tmp_path):
    folder = federation(tmp_path / "federation", "a")
    folder.issuer_key.rename(tmp_path / "safe")
    folder.complete()
    with pytest.raises(TwopflError, match=r"issuer\.key\. Put it back"):
        folder.add("b", None)
    assert [one.certificate.name for one in folder.memberships()] == ["a"]


def test_another_sites_certificate_is_refused(tmp_path):
    folder = federation(tmp_path, "a", "b")
    a, b = (folder.invitation_of(name).path for name in "ab")
    shutil.copy(b / "membership.json", a)
    with pytest.raises(TwopflError, match="does not certify a with the key in this folder"):
        Identity.load(a)
