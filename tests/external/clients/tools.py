"""Third-party clients, each in a virtual environment of its own, installed on first use."""

import importlib.metadata
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HOME = Path(os.environ.get("CLIENT_VENVS") or Path(__file__).parents[3] / ".venv-clients")
# The build that this project runs on: where that is a CPU build, no CUDA library is downloaded.
TORCH = f"torch=={importlib.metadata.version('torch')}"
# The tools are given local files and one loopback URL, and must look for nothing else.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_PROXY": "*",
}


@dataclass(frozen=True)
class Tool:
    name: str
    requirements: tuple[str, ...]
    needs_torch: bool = False
    without_dependencies: str | None = None

    def run(self, program, *arguments, cwd):
        """The program's output. It must succeed."""
        done = subprocess.run(
            [self._installed() / "bin" / program, *map(str, arguments)],
            cwd=cwd,
            env=os.environ
            | OFFLINE
            | {"HF_HOME": str(cwd), "HF_HUB_CACHE": str(cwd / "hub"), "NO_COLOR": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(done.stdout[-20_000:])
        assert done.returncode == 0, f"{self.name} failed"
        return done.stdout

    def _installed(self):
        venv = HOME / self.name
        stamp = venv / "installed.txt"
        if stamp.exists() and stamp.read_text() == repr(self):
            return venv
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        pip = [venv / "bin" / "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
        if self.needs_torch and subprocess.run([*pip, TORCH]).returncode:
            build = TORCH.partition("+")[2]
            subprocess.run(
                [*pip, "--index-url", f"https://download.pytorch.org/whl/{build}", TORCH], check=True
            )
        subprocess.run([*pip, *self.requirements], check=True)
        if self.without_dependencies:
            subprocess.run([*pip, "--no-deps", self.without_dependencies], check=True)
        stamp.write_text(repr(self))
        return venv


SCHEMATHESIS = Tool("schemathesis", ("schemathesis==4.32.5",))
GUIDELLM = Tool("guidellm", ("guidellm==0.8.1",), needs_torch=True)
AIPERF = Tool("aiperf", ("aiperf==0.13.0",))
LM_EVAL = Tool("lm-eval", ("lm-eval[api]==0.4.13", "transformers"))
SGLANG = Tool(
    "sglang",
    (
        *("aiohttp", "datasets", "meteorjson", "msgspec", "pillow", "psutil"),
        *("pybase64", "pyzmq", "requests", "transformers", "triton"),
    ),
    needs_torch=True,
    without_dependencies="sglang==1.0.1",  # its own would bring the whole GPU stack
)
