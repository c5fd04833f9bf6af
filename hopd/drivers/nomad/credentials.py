"""Mutual TLS for tasks: the daemon's certificate, and the client certificate that it signs for each job."""

import hashlib
import ssl
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID

from hopd.drivers.nomad.tunnel import DAEMON_NAME
from hopd.drivers.protocol import DriverError
from hopd.system.files import write_atomically

# Certificates never expire, so a node's clock cannot matter. The daemon revokes one by forgetting its job.
_NOT_BEFORE = datetime(2000, 1, 1, tzinfo=UTC)
_NOT_AFTER = datetime(9999, 1, 1, tzinfo=UTC)


class Credentials:
    """The daemon's key and self-signed certificate. They are kept in one PEM file, which is made on first use."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            new_key = Ed25519PrivateKey.generate()
            extensions = (
                x509.BasicConstraints(ca=True, path_length=0),
                x509.SubjectAlternativeName([x509.DNSName(DAEMON_NAME)]),
            )
            self_signed = _key_and_certificate(DAEMON_NAME, new_key, new_key, *extensions)
            write_atomically(path, self_signed.encode(), replace=False)
        try:
            pem = path.read_bytes()
            key = load_pem_private_key(pem, None)
            certificate = x509.load_pem_x509_certificate(pem)
            if not isinstance(key, Ed25519PrivateKey):
                raise ValueError
        except ValueError:
            raise DriverError(f"{path} is damaged", "put it back, or stop hopd's jobs in Nomad and delete it") from None
        self._key = key
        self.certificate = certificate.public_bytes(Encoding.PEM).decode()
        digest = hashlib.sha256(self.certificate.encode()).hexdigest()
        self.job_prefix = f"hopd-{digest[:6]}-"
        """The start of this daemon's job names, which tells them from those of other daemons in the same cluster."""
        self.server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.server_context.minimum_version = ssl.TLSVersion.TLSv1_3
        self.server_context.num_tickets = 0
        self.server_context.verify_mode = ssl.CERT_REQUIRED
        self.server_context.load_cert_chain(path)
        self.server_context.load_verify_locations(cadata=self.certificate)

    def issue(self, job: str) -> str:
        """Returns a new key and certificate for the job, as PEM.

        They are for client authentication only, so they cannot impersonate the daemon.
        """
        client_only = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
        return _key_and_certificate(job, Ed25519PrivateKey.generate(), self._key, client_only)


def _key_and_certificate(
    name: str, key: Ed25519PrivateKey, signer: Ed25519PrivateKey, *extensions: x509.ExtensionType
) -> str:
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(f"CN={DAEMON_NAME}"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        extensions=[x509.Extension(extension.oid, True, extension) for extension in extensions],
        not_valid_before=_NOT_BEFORE,
        not_valid_after=_NOT_AFTER,
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return (private + builder.sign(signer, None).public_bytes(Encoding.PEM)).decode()
