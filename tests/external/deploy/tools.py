"""The programs that scripts/install-deploy-tools fetches, and the files under test."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "pdserve"
SEARCH_PATH = f"{ROOT / '.venv-deploy' / 'bin'}:{os.environ['PATH']}"
LEAST_VALUES = {"model": "Qwen/Qwen3-8B", "image": {"repository": "example.test/pdserve"}}


def tool(name):
    return shutil.which(name, path=SEARCH_PATH) or pytest.skip(f"needs {name}: scripts/install-deploy-tools")


def run(name, *arguments, fails=False, **options):
    """Its output; with `fails`, its errors."""
    done = subprocess.run([tool(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stderr if fails else done.stdout


def helm_template(values, **options):
    arguments = ("template", "demo", CHART, "--values", "-")
    environment = os.environ | {"KUBECONFIG": os.devnull}
    return run("helm", *arguments, input=json.dumps(LEAST_VALUES | values), env=environment, **options)


def render_chart(values):
    """The objects, by kind and name."""
    objects = filter(None, yaml.safe_load_all(helm_template(values)))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def render_compose(**variables):
    arguments = ("--file", DEPLOY / "compose.yaml", "config", "--format", "json")
    return json.loads(run("docker-compose", *arguments, env=variables))["services"]


def dockerfile(instruction):
    """The arguments of each use of an instruction."""
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ")
    return re.findall(rf"^{instruction} (.*)", text, re.MULTILINE)
