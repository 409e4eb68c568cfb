"""A certificate authority for a test."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


class Authority:
    """`ca` is its own certificate. `cert` and `key` are those of a server or a client at `address`."""

    def __init__(self, folder, name, address="127.0.0.1"):
        self.ca, self.cert, self.key = (folder / f"{name}-{part}.pem" for part in ("ca", "cert", "key"))
        own, leaf = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

        def sign(key, subject, extension):
            now = datetime.now(UTC)
            names = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (name, subject))
            span = now - timedelta(hours=1), now + timedelta(days=1)
            builder = x509.CertificateBuilder(*names, key.public_key(), x509.random_serial_number(), *span)
            return builder.add_extension(extension, False).sign(own, hashes.SHA256()).public_bytes(PEM)

        self.ca.write_bytes(sign(own, name, x509.BasicConstraints(True, None)))
        names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
        self.cert.write_bytes(sign(leaf, f"of {name}", names))
        self.key.write_bytes(
            leaf.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )

    def flags(self, prefix, trusting=None):
        return f"{prefix}-cert", self.cert, f"{prefix}-key", self.key, f"{prefix}-ca", (trusting or self).ca
