"""Makes the TLS certificates and the keys, and signs with them (ECDSA on P-384)."""

import ipaddress
import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from pydantic import Field

from twopfl_flwr.config.schema import Frozen
from twopfl_flwr.errors import TwopflError

VALID_DAYS = 5 * 365
_ECDSA = ec.ECDSA(hashes.SHA384())
_CERTIFICATE = "site certificate"


@dataclass(frozen=True)
class Certificates:
    authority: bytes
    server: bytes
    server_key: bytes


def certificates(host: str) -> Certificates:
    """The CA's private key is discarded after signing, so that it cannot be stolen."""
    authority_key, key = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    issuer, now = _name("twopfl authority"), datetime.now(UTC)

    def sign(
        subject: x509.Name, holder: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        builder = x509.CertificateBuilder(
            issuer,
            subject,
            holder.public_key(),
            x509.random_serial_number(),
            now - timedelta(days=1),
            now + timedelta(days=VALID_DAYS),
        )
        # Python 3.13 refuses a chain without these two.
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(holder.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, critical)
        return builder.sign(authority_key, hashes.SHA384()).public_bytes(Encoding.PEM)

    may_sign = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    return Certificates(
        sign(issuer, authority_key, x509.BasicConstraints(True, 0), may_sign),
        sign(
            _name("twopfl server"),
            key,
            x509.BasicConstraints(False, None),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            x509.SubjectAlternativeName(map(_host, dict.fromkeys([host, "127.0.0.1"]))),
        ),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def key_pair() -> tuple[bytes, bytes]:
    """A private and a public key, in the OpenSSH format that Flower reads."""
    key = ec.generate_private_key(ec.SECP384R1())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption())
    return private, key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"


def as_registered(public: bytes) -> bytes | None:
    """A public key as the SuperLink lists it, or None if it is not one that Flower takes."""
    try:
        key = serialization.load_ssh_public_key(public.strip())
    except (ValueError, UnsupportedAlgorithm):
        return None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        return None
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def private_key(private: bytes) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_ssh_private_key(private, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise TwopflError("A .key file in the deployment's folder is damaged. Restore it.")
    return key


def public_half(private: bytes) -> str:
    """As `as_registered` gives it."""
    public = private_key(private).public_key()
    return public.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


def sign(private: bytes, purpose: str, content: bytes) -> bytes:
    return private_key(private).sign(_for_purpose(purpose, content), _ECDSA)


def verify(public: str, purpose: str, content: bytes, signature: bytes) -> bool:
    try:
        key = serialization.load_pem_public_key(public.encode())
        if not isinstance(key, ec.EllipticCurvePublicKey):
            return False
        key.verify(signature, _for_purpose(purpose, content), _ECDSA)
    except (InvalidSignature, ValueError, UnsupportedAlgorithm):
        return False
    return True


class SiteCertificate(Frozen):
    """The issuer's signature over a site's name and public key."""

    name: str
    public_key: str
    signature: Annotated[str, Field(pattern=r"^([0-9a-f]{2})+$")]

    @classmethod
    def issue(cls, issuer: bytes, name: str, public_key: str) -> Self:
        signature = sign(issuer, _CERTIFICATE, json.dumps([name, public_key]).encode())
        return cls(name=name, public_key=public_key, signature=signature.hex())

    def is_issued_by(self, issuer: str) -> bool:
        content = json.dumps([self.name, self.public_key]).encode()
        return verify(issuer, _CERTIFICATE, content, bytes.fromhex(self.signature))


def _for_purpose(purpose: str, content: bytes) -> bytes:
    """So that no signature passes for one of another kind, such as Flower's on a timestamp."""
    return f"twopfl {json.dumps(purpose)}\n".encode() + content


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
