"""`pdserve worker`"""

from pdserve.cli.options import with_settings
from pdserve.common.config import EngineConfig, HandoffConfig, ModelConfig, PatienceConfig, WorkerConfig
from pdserve.common.secret import AccessConfig


@with_settings
def worker(
    model: ModelConfig,
    config: WorkerConfig,
    engine: EngineConfig,
    handoff: HandoffConfig,
    access: AccessConfig,
    patience: PatienceConfig,
) -> None:
    """Run one prefill, decode or co-located worker."""
    from pdserve.worker.serve import serve_worker

    serve_worker(model, engine, handoff, config, access, patience)
