"""Settings for reaching an etcd cluster: TLS and login."""

from dataclasses import dataclass

from pdserve.common.config.field import setting


@dataclass(frozen=True)
class EtcdConfig:
    """etcd"""

    etcd_cacert: str | None = setting(None, "Use TLS, and trust the authorities in this PEM file.")
    etcd_cert: str | None = setting(None, "Use TLS, and show the client certificate in this PEM file.")
    etcd_key: str | None = setting(None, "The PEM file with the private key of --etcd-cert.")
    etcd_user: str | None = setting(None, "The user to log in as.")
    etcd_password: str | None = setting(None, "The password of --etcd-user.", secret=True)
