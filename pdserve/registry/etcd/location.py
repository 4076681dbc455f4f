"""What a `--registry` URL means, and the settings for reaching etcd: TLS and login."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from pdserve.common.config.field import setting
from pdserve.common.errors import UsageError
from pdserve.common.net.address import join_address

ETCD_PORT = 2379
DEFAULT_PREFIX = "pdserve"


@dataclass(frozen=True)
class EtcdConfig:
    """etcd"""

    etcd_cacert: str | None = setting(None, "Use TLS, and trust the authorities in this PEM file.")
    etcd_cert: str | None = setting(None, "Use TLS, and show the client certificate in this PEM file.")
    etcd_key: str | None = setting(None, "The PEM file with the private key of --etcd-cert.")
    etcd_user: str | None = setting(None, "The user to log in as.")
    etcd_password: str | None = setting(None, "The password of --etcd-user.", secret=True)


@dataclass(frozen=True)
class EtcdLocation:
    endpoints: tuple[tuple[str, int], ...]
    prefix: bytes  # of the workers' keys
    tls: tuple[bytes | None, bytes | None, bytes | None] | None  # authorities, private key, certificate
    login: tuple[str, str] | None

    def __repr__(self) -> str:
        return ",".join(join_address(*endpoint) for endpoint in self.endpoints)


def is_etcd(url: str) -> bool:
    return url.startswith(("etcd://", "etcds://"))


def _pem(path: str | None, flag: str) -> bytes | None:
    if path is None:
        return None
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path} ({error.strerror}): check {flag}") from None
    if b"-----BEGIN " not in data:
        raise UsageError(f"{path} is not a PEM file: check {flag}")
    return data


def _endpoint(text: str) -> tuple[str, int]:
    try:
        parts = urlsplit("//" + text.strip())
        if parts.hostname and parts.port != 0:
            return parts.hostname, parts.port or ETCD_PORT
    except ValueError:
        pass
    raise UsageError(
        f"{text!r} in --registry is not a host: write it like etcd://10.0.0.1:2379,10.0.0.2:2379"
    )


def locate_etcd(url: str, config: EtcdConfig) -> EtcdLocation:
    scheme, _, rest = url.partition("://")
    if "@" in rest:
        raise UsageError("--registry must not contain credentials: use --etcd-user and --etcd-password")
    hosts, _, prefix = rest.replace(f",{scheme}://", ",").partition("/")
    if (config.etcd_cert is None) != (config.etcd_key is None):
        raise UsageError("--etcd-cert and --etcd-key go together: give both")
    if (config.etcd_user is None) != (config.etcd_password is None):
        raise UsageError("--etcd-user and --etcd-password go together: give both")
    tls = (
        _pem(config.etcd_cacert, "--etcd-cacert"),
        _pem(config.etcd_key, "--etcd-key"),
        _pem(config.etcd_cert, "--etcd-cert"),
    )
    return EtcdLocation(
        tuple(_endpoint(host) for host in hosts.split(",")),
        f"/{prefix.strip('/') or DEFAULT_PREFIX}/workers/".encode(),
        tls if any(tls) or scheme == "etcds" else None,
        (config.etcd_user, config.etcd_password or "") if config.etcd_user else None,
    )
