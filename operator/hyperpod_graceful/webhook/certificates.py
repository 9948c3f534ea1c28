"""The webhook's self-signed certificates: issuing, renewing and trusting them. No I/O."""

import re
import secrets
from dataclasses import dataclass
from datetime import datetime, timezone

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from hyperpod_graceful_patch.log import ignored

_CLOCK_SKEW = 3600
_BLOCK = re.compile(
    rb"(-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----\n?)"
    rb"(-----BEGIN PRIVATE KEY-----[^-]+-----END PRIVATE KEY-----\n)?"
)


@dataclass(frozen=True)
class Certificate:
    pem: bytes
    key: bytes
    issued: float
    expires: float
    hostnames: tuple[str, ...]


def issue(hostname: str, now: float, lifetime: float) -> Certificate:
    key = ec.generate_private_key(ec.SECP256R1())
    # The name is unique, because OpenSSL picks among trusted certificates by name.
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"hyperpod-graceful {secrets.token_hex(4)}")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime.fromtimestamp(now - _CLOCK_SKEW, timezone.utc))
        .not_valid_after(datetime.fromtimestamp(now + lifetime, timezone.utc))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(hostname)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return parse(certificate.public_bytes(pem) + private)[0]


def parse(text: bytes) -> list[Certificate]:
    """Each certificate with the key that follows it, if one does. Damaged ones are left out."""
    found = []
    for pem, key in _BLOCK.findall(text):
        try:
            certificate = x509.load_pem_x509_certificate(pem)
        except ValueError:
            ignored()
            continue
        names = [e.value for e in certificate.extensions if isinstance(e.value, x509.SubjectAlternativeName)]
        hostnames = tuple(names[0].get_values_for_type(x509.DNSName)) if names else ()
        issued = certificate.not_valid_before_utc.timestamp() + _CLOCK_SKEW
        pem = pem.rstrip() + b"\n"
        found.append(Certificate(pem, key, issued, certificate.not_valid_after_utc.timestamp(), hostnames))
    return found


def renewed(stored: list[Certificate], hostname: str, now: float, lifetime: float) -> list[Certificate]:
    """The usable certificates, oldest first, plus a new one once the newest has a third of its life left."""
    usable = [each for each in stored if each.key and each.expires > now and hostname in each.hostnames]
    if usable:
        newest = usable[-1]
        if now < newest.issued + min(newest.expires - newest.issued, lifetime) * 2 / 3:
            return usable
    return [*usable[-1:], issue(hostname, now, lifetime)]


def bundle(trusted: bytes, stored: list[Certificate], now: float) -> bytes:
    """The new caBundle. It keeps unexpired certificates, since another replica may still serve one."""
    return b"".join(dict.fromkeys(each.pem for each in [*parse(trusted), *stored] if each.expires > now))
