"""The one definition of a worker's load: 0 is idle and 1 is full.

Placement applies it to the requests that a worker has or has been promised, role changes to its latest
report, and the pool sizes that operators see to the mean of its recent reports.
"""

from pdserve.common.peers import WorkerInfo
from pdserve.common.stats import StepCost


def worker_load(info: WorkerInfo, kv_tokens: float, requests: float, itl_used: float = 0.0) -> float:
    """The largest of its shares of the KV pool, of --max-running-requests and of the ITL limit."""
    return max(kv_tokens / (info.total_pages * info.page_size), requests / info.max_running, itl_used)


def itl_share(cost: StepCost, limit: float, context: float, rows: int = 0) -> float:
    """How much of the time between the shortest possible step and `limit` a batch of decodes takes.

    `context` is the tokens of KV that it reads. Without `rows`, only that reading is counted.
    """
    compute = max(0.0, cost.token * rows - cost.least) + cost.token * rows / 3
    return (cost.key * context + compute) / (limit - cost.least) if limit > cost.least else 0.0
