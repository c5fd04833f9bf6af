"""The daemon's certificate for its nodes, and the ones that it signs for them: one for each job, named after it."""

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
from hopd.files import write_atomically

# A credential ends when the daemon forgets its job, so nothing depends on a node's clock.
_LONG_AGO, _NEVER = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


class Credentials:
    def __init__(self, path: Path) -> None:
        if not path.exists():
            own = Ed25519PrivateKey.generate()
            roles = (
                x509.BasicConstraints(ca=True, path_length=0),
                x509.SubjectAlternativeName([x509.DNSName(DAEMON_NAME)]),
            )
            write_atomically(path, _certified(DAEMON_NAME, own, own, *roles).encode(), replace=False)
        try:
            key, certificate = load_pem_private_key(pem := path.read_bytes(), None), x509.load_pem_x509_certificate(pem)
            if not isinstance(key, Ed25519PrivateKey):
                raise ValueError
        except ValueError:
            raise DriverError(f"{path} is damaged", "put it back, or stop hopd's jobs in Nomad and delete it") from None
        self._key = key
        self.certificate = certificate.public_bytes(Encoding.PEM).decode()
        self.job_prefix = f"hopd-{hashlib.sha256(self.certificate.encode()).hexdigest()[:6]}-"
        """Tells this daemon's jobs from another's."""
        self.listening = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.listening.minimum_version = ssl.TLSVersion.TLSv1_3
        self.listening.num_tickets = 0
        self.listening.verify_mode = ssl.CERT_REQUIRED
        self.listening.load_cert_chain(path)
        self.listening.load_verify_locations(cadata=self.certificate)

    def issue(self, job: str) -> str:
        """It cannot pass for the daemon's."""
        only_dials = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
        return _certified(job, Ed25519PrivateKey.generate(), self._key, only_dials)


def _certified(name: str, key: Ed25519PrivateKey, signer: Ed25519PrivateKey, *roles: x509.ExtensionType) -> str:
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(f"CN={DAEMON_NAME}"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        extensions=[x509.Extension(role.oid, True, role) for role in roles],
        not_valid_before=_LONG_AGO,
        not_valid_after=_NEVER,
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return (private + builder.sign(signer, None).public_bytes(Encoding.PEM)).decode()
