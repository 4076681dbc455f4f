"""`pdserve`, with a device that fails on its twentieth step."""

from pdserve.cli.main import main
from pdserve.worker.core import WorkerCore

step_done = WorkerCore.step_done


def fail_in_time(core, result, now):
    if core.scheduler.counters.steps >= 20:
        raise RuntimeError("the device fell over")
    step_done(core, result, now)


if __name__ == "__main__":
    WorkerCore.step_done = fail_in_time
    main()
