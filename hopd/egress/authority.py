"""The daemon's certificate authority. Boxes trust it, so the relay can intercept TLS to a secret's hosts."""

import ipaddress
import os
import ssl
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from hopd.core.errors import HopdError, UsageError
from hopd.egress.policy import as_address
from hopd.system.files import write_atomically
from hopd.system.linux import file_in_memory

_PEM = serialization.Encoding.PEM
_CA_KEY_USAGE = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


class Authority:
    def __init__(self, path: Path) -> None:
        """Loads the authority's key and certificate from `path`. Creates them if the file does not exist."""
        if not path.exists():
            write_atomically(path, _new_authority(), replace=False)
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), None)
            self._certificate = x509.load_pem_x509_certificate(path.read_bytes())
        except ValueError:
            key = None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise HopdError(f"{path} is damaged", "delete it; hopd then makes a new one and gives it to boxes")
        self._key = key
        self.certificate = self._certificate.public_bytes(_PEM).decode()
        self._contexts = lru_cache(256)(self._make_context)

    def context(self, host: str) -> ssl.SSLContext:
        """Returns a TLS server context with a certificate for that host."""
        return self._contexts(host, date.today())

    def _make_context(self, host: str, _day: date) -> ssl.SSLContext:
        """Issues a certificate for the host. `_day` is only part of the cache's key, so that each day has a new one."""
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.IPAddress(ipaddress.ip_address(host)) if as_address(host) else x509.DNSName(host)
        certificate = (
            _certificate_builder(_common_name(host[-64:]), self._certificate.subject, key, timedelta(days=30))
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with file_in_memory(_bundle(key, certificate)) as file:  # The ssl module loads keys only from files.
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def read_certificates(path: Path) -> str:
    """Returns the certificates in a PEM or DER file, as PEM. Anything else in the file, such as a key, is left out."""
    data = path.read_bytes()
    try:
        is_der = data[:2] == b"\x30\x82"
        certificates = [x509.load_der_x509_certificate(data)] if is_der else x509.load_pem_x509_certificates(data)
    except ValueError:
        raise UsageError(f"{path} holds no certificate", "give --box-ca-file a PEM or DER file") from None
    return "".join(certificate.public_bytes(_PEM).decode() for certificate in certificates)


def _new_authority() -> bytes:
    """Returns a new private key and its self-signed CA certificate, as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = _common_name(f"hopd {os.urandom(4).hex()}")
    certificate = (
        _certificate_builder(name, name, key, timedelta(days=30 * 365))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_CA_KEY_USAGE, critical=True)
        .sign(key, hashes.SHA256())
    )
    return _bundle(key, certificate)


def _common_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _certificate_builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, life: timedelta
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
    builder = builder.not_valid_before(now - timedelta(days=1)).not_valid_after(now + life)
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _bundle(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> bytes:
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private + certificate.public_bytes(_PEM)
