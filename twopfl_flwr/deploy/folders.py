"""The files in the coordinator's folder and in a site's, and their permissions."""

import json
import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pydantic import ValidationError

from twopfl_flwr.config.schema import Frozen
from twopfl_flwr.deploy import credentials
from twopfl_flwr.deploy.credentials import SiteCertificate
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.privacy.policy import POLICY
from twopfl_flwr.storage import append, explained, write_whole

FOLDER_VARIABLE = "TWOPFL_DEPLOYMENT"
DEFAULT_PORT = 8443
OWNER_ONLY = 0o600


class Address(Frozen):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            parts = urlsplit(f"//{text.removeprefix('https://').rstrip('/')}")
            host, port = parts.hostname or "", parts.port or DEFAULT_PORT
            if not re.fullmatch(r"[a-z0-9.:_-]+", host) or parts.path or parts.username:
                raise ValueError
        except ValueError as error:
            raise TwopflError(
                f"Cannot read the address {text!r}. Write HOST or HOST:PORT, as sites reach it."
            ) from error
        if host in ("0.0.0.0", "::"):
            raise TwopflError(f"No site can reach {host}. Give this machine's name or address.")
        return cls(host=host, port=port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Invitation(Frozen):
    name: str
    server: Address


class PublicKeys(Frozen):
    coordinator: str  # Signs jobs.
    issuer: str  # Signs the sites' certificates.


class Membership(Frozen):
    """Whose signatures a site accepts, and its own certificate. None of it is secret."""

    keys: PublicKeys
    certificate: SiteCertificate


@dataclass(frozen=True)
class _Folder:
    path: Path

    @property
    def authority(self) -> Path:
        return self.path / "ca.crt"

    @property
    def state(self) -> Path:
        """What the running processes write. It can be deleted while they are stopped."""
        return self.path / "state"

    def secure(self) -> None:
        """Hide the folder from other users and from git. Copying it may have undone either."""
        with explained(self.path):
            self.state.mkdir(parents=True, exist_ok=True)
            self.path.chmod(0o700)
            for key in self.path.glob("*.key"):
                key.chmod(OWNER_ONLY)
        ignore = self.path / ".gitignore"
        if not ignore.exists():
            write_whole(ignore, b"*\n")
        elif not {b"*", b"*.key"} & set(ignore.read_bytes().splitlines()):
            append(ignore, b"\n*.key\n/state/\n/runs/\n")

    def _check_unused(self, *own: str) -> None:
        """Refuse a folder with other files, as `secure` changes its permissions and .gitignore."""
        ours = {"state", ".gitignore", "ca.crt", *own}
        if self.path.is_file() or (
            self.path.exists() and {entry.name for entry in self.path.iterdir()} - ours
        ):
            raise TwopflError(f"{self.path} holds other files. Name a new or empty folder.")


class SiteFolder(_Folder):
    @property
    def key(self) -> Path:
        return self.path / "site.key"

    @property
    def public_key(self) -> Path:
        return self.path / "site.pub"

    @property
    def _invitation(self) -> Path:
        return self.path / "site.json"

    @property
    def _membership(self) -> Path:
        return self.path / "membership.json"

    @property
    def has_membership(self) -> bool:
        """A folder in format 1 has none."""
        return self._membership.exists()

    @property
    def cache(self) -> Path:
        return self.state / "decoded"

    @property
    def audit(self) -> Path:
        return self.path / "audit.jsonl"

    @property
    def connected(self) -> Path:
        """A marker file that exists while the site is connected."""
        return self.state / "connected"

    @property
    def is_site(self) -> bool:
        return self._invitation.exists()

    def make_key(self) -> bytes:
        """Returns the public key. An existing key pair is kept."""
        if not (self.key.exists() and self.public_key.exists()):
            if not self.is_site:
                self._check_unused(self.public_key.name, POLICY)
            self.secure()
            private, public = credentials.key_pair()
            write_whole(self.public_key, public)
            write_whole(self.key, private, OWNER_ONLY)
        return self.public_key.read_bytes()

    def invite(self, invitation: Invitation, authority: bytes) -> None:
        self.secure()
        write_whole(self.authority, authority)
        write_whole(self._invitation, invitation.model_dump_json(indent=1).encode())

    def invitation(self) -> Invitation:
        if missing := [p.name for p in (self._invitation, self.authority) if not p.exists()]:
            raise TwopflError(
                f"{self.path} has no {listing(missing)}. Copy the coordinator's invitation into it."
            )
        if not self.key.exists():
            raise TwopflError(
                f"{self.path} has no {self.key.name}. Copy this invitation into the folder that "
                "`twopfl deploy key` made, and start the site from there."
            )
        try:
            return Invitation.model_validate_json(self._invitation.read_bytes())
        except ValidationError as error:
            raise TwopflError(f"{self._invitation} is damaged. Copy it again.") from error

    def save_membership(self, membership: Membership) -> None:
        write_whole(self._membership, membership.model_dump_json(indent=1).encode())

    def membership(self) -> Membership:
        name = self.invitation().name
        membership = _parsed(Membership, self._membership)
        certificate, own = membership.certificate, credentials.public_half(self.key.read_bytes())
        is_own = (certificate.name, certificate.public_key) == (name, own)
        if not (is_own and certificate.is_issued_by(membership.keys.issuer)):
            raise TwopflError(
                f"{self._membership} does not certify {name} with the key in this folder. Send "
                f"{self.public_key.name} to the coordinator, and ask for a new invitation."
            )
        return membership


class ServerFolder(_Folder):
    """A site is registered for as long as its public key is in sites/."""

    @property
    def certificate(self) -> Path:
        return self.path / "server.crt"

    @property
    def key(self) -> Path:
        return self.path / "server.key"

    @property
    def coordinator_key(self) -> Path:
        return self.path / "coordinator.key"

    @property
    def issuer_key(self) -> Path:
        """A running server never reads it, so it can be kept elsewhere until a site is added."""
        return self.path / "issuer.key"

    @property
    def _public_keys(self) -> Path:
        return self.path / "keys.json"

    @property
    def _settings(self) -> Path:
        return self.path / "server.json"

    def create(self, address: Address) -> None:
        if self._settings.exists():
            if self.address() != address:
                raise TwopflError(
                    f"{self.path} is set up for {self.address()}. Use another folder for {address}."
                )
            self.complete()
            return
        self._check_unused(self.certificate.name, self.key.name)
        self.secure()
        made = credentials.certificates(address.host)
        write_whole(self.authority, made.authority)
        write_whole(self.certificate, made.server)
        write_whole(self.key, made.server_key, OWNER_ONLY)
        write_whole(self._settings, address.model_dump_json(indent=1).encode())
        self.complete()

    def complete(self) -> None:
        """Add what a new folder, or one in format 1, lacks: signing keys, and certificates."""
        self.address()
        if not self._public_keys.exists():
            self.secure()
            for path in (self.coordinator_key, self.issuer_key):
                if not path.exists():
                    write_whole(path, credentials.key_pair()[0], OWNER_ONLY)
            keys = PublicKeys(
                coordinator=credentials.public_half(self.coordinator_key.read_bytes()),
                issuer=credentials.public_half(self.issuer_key.read_bytes()),
            )
            write_whole(self._public_keys, keys.model_dump_json(indent=1).encode())
        for name, public in self.sites().items():
            if not self._membership_of(name).exists():
                self._certify(name, public)

    def signing_key(self) -> bytes:
        if not self.coordinator_key.exists():
            raise TwopflError(
                f"{self.coordinator_key} is missing, so no job can be signed. Restore it or, after "
                "an upgrade, restart the server."
            )
        return self.coordinator_key.read_bytes()

    def memberships(self) -> list[Membership]:
        return [_parsed(Membership, self._membership_of(name)) for name in self.sites()]

    def _membership_of(self, name: str) -> Path:
        return self.path / "sites" / f"{name}.json"

    def _certify(self, name: str, public: bytes) -> None:
        membership = Membership(
            keys=_parsed(PublicKeys, self._public_keys),
            certificate=SiteCertificate.issue(self._issuer(), name, public.decode()),
        )
        if (invitation := self.invitation_of(name)).is_site:
            invitation.save_membership(membership)
        write_whole(self._membership_of(name), membership.model_dump_json(indent=1).encode())

    def _issuer(self) -> bytes:
        if not self.issuer_key.exists():
            raise TwopflError(f"Certifying a site needs {self.issuer_key}. Put it back.")
        return self.issuer_key.read_bytes()

    def address(self) -> Address:
        try:
            return Address.model_validate_json(self._settings.read_bytes())
        except (OSError, ValidationError) as error:
            raise TwopflError(
                f"{self.path} is not a server's folder. Name the one from `twopfl deploy init`."
            ) from error

    def sites(self) -> dict[str, bytes]:
        """Public keys by name."""
        return self._keys("sites")

    def _keys(self, folder: str) -> dict[str, bytes]:
        paths = sorted((self.path / folder).glob("*.pub"))
        keys = {path.stem: credentials.as_registered(path.read_bytes()) for path in paths}
        return {name: key for name, key in keys.items() if key}

    def add(self, name: str, public: bytes | None) -> SiteFolder:
        """Returns the invitation. Without a `public` key, a key pair is made and put in it."""
        invitation, sites = Invitation(name=name, server=self.address()), self.sites()
        if not re.fullmatch(r"\w[\w.-]{0,59}", name):
            raise TwopflError(f"A site cannot be called {name!r}. Use letters, digits, - _ and .")
        if name.casefold() in map(str.casefold, sites):
            raise TwopflError(
                f"There is already a site {name}. Revoke it first, or choose another name."
            )
        if public is not None:
            if not (key := credentials.as_registered(public)):
                raise TwopflError(
                    "That is no public key. Give the site.pub of `twopfl deploy key`."
                )
            if owners := [other for other in sites if sites[other] == key]:
                raise TwopflError(f"That key is {owners[0]}'s. Each site needs its own.")
            if key in self._keys("revoked").values():
                raise TwopflError("That key was revoked. Have the site make one in a new folder.")
        self.complete()
        self._issuer()  # Fails before the site is half added.
        site = self.invitation_of(name)
        site.invite(invitation, self.authority.read_bytes())
        write_whole(self.path / "sites" / f"{name}.pub", public or site.make_key())
        self._certify(name, self.sites()[name])
        return site

    def revoke(self, name: str) -> None:
        self.address()
        if name not in self.sites():
            raise TwopflError(
                f"There is no site {name!r}. The sites: {listing(self.sites()) or 'none'}."
            )
        revoked = self.path / "revoked" / f"{name}-{secrets.token_hex(4)}.pub"
        with explained(revoked):
            revoked.parent.mkdir(exist_ok=True)
            (self.path / "sites" / f"{name}.pub").replace(revoked)
        # Otherwise, adding the name again would reuse the revoked key.
        site = self.invitation_of(name)
        for path in (site.key, site.public_key, self._membership_of(name)):
            path.unlink(missing_ok=True)

    def invitation_of(self, name: str) -> SiteFolder:
        return SiteFolder(self.path / "invitations" / name)

    def secret(self) -> Path:
        """A file whose content shows Flower's loopback port that a caller is this account."""
        path = self.state / "loopback.key"
        if not path.exists():
            write_whole(path, secrets.token_hex(32).encode(), OWNER_ONLY)
        return path

    def port(self) -> int | None:
        """The loopback port on which the SuperLink last started."""
        path = self.state / "port"
        return int(path.read_text()) if path.exists() else None

    def save_port(self, port: int) -> None:
        write_whole(self.state / "port", str(port).encode())

    def nodes(self) -> dict[int, str]:
        """The sites' names by Flower's node id, which changes whenever the server starts."""
        names = json.loads((self.state / "nodes.json").read_bytes())
        return {int(node): name for node, name in names.items()}

    def save_nodes(self, names: dict[int, str]) -> None:
        write_whole(self.state / "nodes.json", json.dumps(names).encode())


def _parsed[T: Frozen](kind: type[T], path: Path) -> T:
    try:
        return kind.model_validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        raise TwopflError(f"{path} is missing or damaged. Restore it.") from error
