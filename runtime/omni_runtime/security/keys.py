"""The keys and certificates derived from the cluster secret. The secret itself never leaves its process."""

import hashlib
import hmac
import secrets
import ssl
import tempfile
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM, _PKCS8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
_AUTHORITY = x509.Name.from_rfc4514_string("CN=omnifleet cluster secret")


class ClusterKeys:
    """Every process with the secret derives the same certificate authority, and signs a new key with it."""

    NAME = "omnifleet"
    """The name in every holder's certificate."""

    def __init__(self, secret: str, second_secret: str | None = None) -> None:
        """A process identifies itself with `secret`, and accepts peers that do so with either."""
        self.second = ClusterKeys(second_secret) if second_secret else None
        # Anyone who can connect can test guesses offline, so scrypt makes each guess cost 16 MiB.
        self._root = hashlib.scrypt(secret.encode(), salt=b"omnifleet 1", n=1 << 14, r=8, p=1, dklen=32)
        self.token = self.derive("coordinator token").hex()
        scalar = int.from_bytes(self.derive("authority")) // 2 + 1  # Below the order of the curve.
        authority = ec.derive_private_key(scalar, ec.SECP256R1())
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.ca = _sign(authority, authority, _AUTHORITY, x509.BasicConstraints(ca=True, path_length=0))
        name = x509.Name.from_rfc4514_string(f"CN={self.NAME}")
        self.cert = _sign(authority, self._key, name, x509.SubjectAlternativeName([x509.DNSName(self.NAME)]))
        self.key = self._key.private_bytes(_PEM, _PKCS8, serialization.NoEncryption())
        accepted = [self, self.second] if self.second else [self]
        self.accepted_tokens: list[str] = [keys.token for keys in accepted]
        self.accepted_cas: bytes = b"".join(keys.ca for keys in accepted)

    def derive(self, purpose: str) -> bytes:
        return hmac.digest(self._root, purpose.encode(), "sha256")

    def context(self, *, is_server: bool) -> ssl.SSLContext:
        """Mutual TLS with other holders of an accepted secret, and with nobody else."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=self.accepted_cas.decode())
        # ssl takes a key only from a file.
        password = secrets.token_hex(32).encode()
        locked = self._key.private_bytes(_PEM, _PKCS8, serialization.BestAvailableEncryption(password))
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(self.cert + locked)
            context.load_cert_chain(file.name, password=password)
        return context


def _sign(
    authority: ec.EllipticCurvePrivateKey,
    subject: ec.EllipticCurvePrivateKey,
    name: x509.Name,
    extension: x509.ExtensionType,
) -> bytes:
    """The certificate is valid at any date, so a wrong clock cannot lock a process out."""
    return (
        x509.CertificateBuilder()
        .issuer_name(_AUTHORITY)
        .subject_name(name)
        .public_key(subject.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime(1970, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .add_extension(extension, critical=False)
        # Every secret's authority has the same name, so a peer that trusts two needs these to pick one.
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(subject.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()), critical=False
        )
        .sign(authority, hashes.SHA256())
        .public_bytes(_PEM)
    )
