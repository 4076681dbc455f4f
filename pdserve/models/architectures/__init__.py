"""One file for each architecture: its `NAMES` in config.json, and `describe`, which gives its spec."""

import importlib
import pkgutil
from typing import Any

from pdserve.common.errors import UsageError
from pdserve.models.spec import ModelSpec, reading_config


def parse_spec(config: dict[str, Any]) -> ModelSpec:
    modules = [
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    ]
    with reading_config("model"):
        wanted = (config.get("architectures") or [config.get("model_type")])[0]
        for module in modules:
            if wanted in module.NAMES:
                return module.describe(config)
    known = ", ".join(module.NAMES[0] for module in modules)
    raise UsageError(f"the architecture {wanted} is not supported: use one of {known}")
