"""`python -m tests.cli.stuck`: pdserve, with a step that hangs or raises once the file STUCK_WHEN exists."""

import os
import threading
from pathlib import Path

from pdserve.cli.main import main
from pdserve.engine.execution.runner import Runner

launch, trigger = Runner.launch, Path(os.environ["STUCK_WHEN"])


def faulty_launch(self, step):
    if trigger.exists():
        if trigger.read_text() == "raise":
            raise RuntimeError("the device fell over")
        trigger.write_text("stuck")
        threading.Event().wait()
    return launch(self, step)


Runner.launch = faulty_launch
main()
