"""Lets a site sign bytes, and check another site's signature without trusting the server."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from twopfl_flwr.deploy import credentials
from twopfl_flwr.deploy.credentials import SiteCertificate
from twopfl_flwr.deploy.folders import SiteFolder


@dataclass(frozen=True)
class Identity:
    """A site's key and certificate, and the public key that issues its federation's certificates.

    A certificate has no expiry: a revoked site's still verifies, though the server shuts it out.
    """

    name: str
    certificate: str  # JSON, and no secret. Send it along with a signature.
    _key: bytes = field(repr=False)
    _issuer: str

    @classmethod
    def load(cls, folder: Path) -> Self:
        """`folder` is the site's own, as in `Node.folder`."""
        site = SiteFolder(folder)
        membership = site.membership()
        certificate = membership.certificate
        return cls(
            certificate.name,
            certificate.model_dump_json(),
            site.key.read_bytes(),
            membership.keys.issuer,
        )

    def sign(self, purpose: str, content: bytes) -> bytes:
        """The signature holds for this `purpose` alone. Put the run and round in `content`."""
        return credentials.sign(self._key, purpose, content)

    def verify(
        self, name: str, certificate: str, purpose: str, content: bytes, signature: bytes
    ) -> bool:
        """Whether the site `name` of this federation signed. Malformed input gives False."""
        try:
            theirs = SiteCertificate.model_validate_json(certificate)
        except ValueError:
            return False
        return (
            theirs.name == name
            and theirs.is_issued_by(self._issuer)
            and credentials.verify(theirs.public_key, purpose, content, signature)
        )
