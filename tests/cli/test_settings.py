"""Flags, variables and the --config file, on the real commands' own options."""

import os
import subprocess
import sys

import pytest
import typer

from pdserve.cli.main import build_app
from pdserve.cli.settings import options
from pdserve.common.errors import UsageError


class Resolved(Exception):
    pass


@pytest.fixture(scope="module")
def program():
    return typer.main.get_command(build_app())


@pytest.fixture
def settings(program, monkeypatch, tmp_path):
    """What a command would run with, given a file's text and some variables."""
    resolve = options.read_secrets

    def stop_there(*arguments):
        raise Resolved(resolve(*arguments))

    monkeypatch.setattr(options, "read_secrets", stop_there)
    monkeypatch.chdir(tmp_path)

    def run(line, file=None, **variables):
        if file is not None:
            (tmp_path / "a.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
            line += " --config a.yaml"
        monkeypatch.setattr(os, "environ", {f"PDSERVE_{name}": value for name, value in variables.items()})
        with pytest.raises(Resolved) as caught:
            program.main(line.split(), "pdserve", standalone_mode=False)
        return caught.value.args[0]

    return run


def test_flags_win_over_variables_and_those_over_the_file(settings):
    assert settings("router")["port"] == 30000
    assert settings("router", "port: 1")["port"] == 1
    assert settings("router", "port: 1", PORT="2")["port"] == 2
    assert settings("router --port 30000", "port: 1", PORT="2")["port"] == 30000
    assert settings("router", CONFIG="a.yaml")["port"] == 1


def test_one_file_serves_every_command(settings):
    file = """
    model: some/model
    revision: 1.10
    page_size: 16
    port: 1
    disaggregation-mode: null
    disaggregation-ib-device: [mlx5_0, mlx5_1]
    context-length:
    router:
      port: 2
      prefill: [http://a:1 8998, http://b:1]
    up:
      prefill: 3
      disable-radix-cache: yes
    bench:
      serve:
        model: served
    drain:
    """
    worker = settings("worker", file)
    assert (worker["model_path"], worker["revision"], worker["page_size"]) == ("some/model", "1.10", 16)
    assert (worker["port"], worker["disaggregation_mode"], worker["context_length"]) == (1, "null", None)
    assert worker["disaggregation_ib_device"] == "mlx5_0,mlx5_1"
    router, up = settings("router", file), settings("up", file)
    assert (router["port"], list(router["prefill"])) == (2, ["http://a:1 8998", "http://b:1"])
    assert (up["prefill"], up["disable_radix_cache"], worker["disable_radix_cache"]) == (3, True, False)
    assert settings("bench serve", file)["model"] == "served"


@pytest.mark.parametrize(
    "file",
    [
        b"\xef\xbb\xbfrouter:\r\n  port: 7\r\n",
        "router:\n  port: 7\n".encode("utf-16"),
        b"# caf\xe9\nrouter:\n\tport:\t7",
        "---\nRouter:\n\xa0\xa0--port:\xa0'7' # why\n---\n",
        '{"router": {"port": 7}}',
        "```yaml\nport: 7\n```\n",
    ],
)
def test_a_file_as_people_save_it(settings, file):
    assert settings("router", file)["port"] == 7


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("port: 1\npage-sise: 16", "a.yaml, line 2: page-sise is not a setting: did you mean page-size?"),
        ("router:\n  page-size: 16", "page-size is not a setting of `pdserve router`"),
        ("wroker:\n  page-size: 16", "did you mean `worker`"),
        ("port: many", "port in a.yaml, line 1 is not valid"),
        ("port: 70000", "65535"),
        ("port: 1\nport: 2", "port is set twice"),
        ("router:\n  port: 1\n\thost: a", "line 3 is indented with a tab"),
        ("port:1", "line 1 is not a setting"),
        ("port: 1\napi-key: hunter2: x", "line 2 is not valid YAML"),
        ("port: &a [*a]", "nested too deeply"),
        ("api-key: hunter2\napi-key-file: key", "keep one"),
        ("api-key-file: absent", "cannot read absent"),
    ],
)
def test_a_fault_in_the_file_is_named(settings, file, words):
    with pytest.raises(UsageError) as caught:
        settings("router", file)
    assert words in str(caught.value) and "hunter2" not in str(caught.value)


def test_faults_in_variables_are_named(settings, capsys):
    with pytest.raises(UsageError, match=r"PDSERVE_CLUSTER_SECERT .* did you mean PDSERVE_CLUSTER_SECRET\?"):
        settings("router", CLUSTER_SECERT="x")
    with pytest.raises(UsageError, match="PDSERVE_PORT is not valid"):
        settings("router", PORT="many")
    assert settings("router", PAGE_SIZE="16", PORT="", IMAGE_BUILD="7")["port"] == 30000
    assert (
        capsys.readouterr().err
        == "pdserve: the variable PDSERVE_IMAGE_BUILD is not a setting, and is ignored\n"
    )


def test_the_variables_that_kubernetes_injects_are_passed_over(settings, capsys):
    links = {"SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": "80", "SERVICE_PORT_HTTP": "80"}
    links |= {"PORT": "tcp://10.0.0.1:80", "PORT_80_TCP": "tcp://10.0.0.1:80", "PORT_80_TCP_PORT": "80"}
    variables = {
        service + name: value for service in ("", "ROUTER_", "METRICS_") for name, value in links.items()
    }
    values = settings("worker", "port: 5", **variables)
    assert (values["port"], values["metrics_port"], capsys.readouterr().err) == (5, None, "")


@pytest.mark.parametrize("name", ["api_key", "admin_api_key", "cluster_secret", "etcd_password"])
def test_every_secret_can_come_from_a_file(settings, tmp_path, name):
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbffrom the file\r\n")
    flag, variable = options.flag(name), name.upper()
    assert settings(f"router {flag}-file secret", **{variable: "other"})[name] == "from the file"
    assert settings("router", f"{name}: other", **{f"{variable}_FILE": "secret"})[name] == "from the file"
    assert settings(f"router {flag} typed", f"{name}_file: secret")[name] == "typed"
    (tmp_path / "secret").write_text("\n")
    with pytest.raises(UsageError, match="must contain the secret"):
        settings(f"router {flag}-file secret")


@pytest.mark.parametrize("flag", ["--watchdog-timeout", "--metrics-port", "--crash-dump-folder"])
def test_a_routers_help_leaves_out_what_only_workers_use(program, settings, capsys, flag):
    for command, is_listed in [("router", False), ("worker", True), ("up", True)]:
        program.main([command, "--help"], "pdserve", standalone_mode=False)
        assert (flag in capsys.readouterr().out) == is_listed
    assert str(settings(f"router {flag} 7")[flag[2:].replace("-", "_")]).startswith("7")


def test_help_shows_no_secret_from_a_variable_or_the_file(program, tmp_path, monkeypatch, capsys):
    (tmp_path / "a.yaml").write_text("api-key: hunter2")
    monkeypatch.setenv("PDSERVE_CLUSTER_SECRET", "hunter3")
    program.main(["router", "--config", str(tmp_path / "a.yaml"), "--help"], "pdserve", standalone_mode=False)
    shown = capsys.readouterr().out
    assert "--api-key" in shown and "hunter" not in shown


def test_a_bad_flag_is_not_blamed_on_the_variable_that_it_overrides(settings):
    with pytest.raises(UsageError, match=r"^--port is not valid .*at most 65535"):
        settings("router --port 70000", PORT="2")
    assert settings("router --port 3", PORT="many")["port"] == 3


def test_help_imports_nothing_heavy():
    code = (
        "import sys, pdserve.cli.main; print({'torch', 'yaml', 'fastapi', 'zmq', 'grpc'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
