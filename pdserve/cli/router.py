"""`pdserve router`"""

from pdserve.api.config import ApiConfig
from pdserve.cli.options import with_settings
from pdserve.common.config import ListenConfig, PatienceConfig, RoutingConfig
from pdserve.common.secret import AccessConfig


@with_settings
def router(
    listening: ListenConfig,
    routing: RoutingConfig,
    api: ApiConfig,
    access: AccessConfig,
    patience: PatienceConfig,
) -> None:
    """Run the load balancer, with the registry that workers join."""
    import logging

    from pdserve.common.address import join_address, listen
    from pdserve.common.logs import configure_logging
    from pdserve.router.serve import serve_router

    listener = listen(listening.host, listening.port, "--port")
    configure_logging("router")
    address = join_address(listening.host, listener.getsockname()[1])
    logging.getLogger(__name__).info("listening on http://%s; give workers that URL as --registry", address)
    serve_router(listener, routing, api, access, patience.drain_timeout)
