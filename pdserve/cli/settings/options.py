"""Flags generated from settings dataclasses, and the flags that pass such settings on to a child process."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from pdserve.cli.settings.sources import FILE_SUFFIX, has_source, load_defaults, read_secrets, variable
from pdserve.common.config.field import Setting
from pdserve.common.config.handoff import IB_DEVICE_HELP
from pdserve.common.system.files import check_writable, write_json

RANK_SETTINGS = (
    *("tp_size", "ep_size", "pp_size", "attn_dp_size", "enable_dp_attention", "dp_size", "gpu_id_step"),
    *("nnodes", "node_rank", "dist_init_addr", "dist_timeout", "rank_timeout"),
    *("moe_a2a_backend", "moe_a2a_dtype", "enable_two_batch_overlap"),
    *("enable_eplb", "ep_num_redundant_experts", "eplb_rebalance_num_iterations"),
)


def _writable(path: Path | None) -> Path | None:
    check_writable(path)
    return path


def save_json(path: Path | None, result: object) -> None:
    """Write a command's result, if --json was given."""
    if path:
        write_json(path, result)


JsonFile = Annotated[
    Path | None, typer.Option("--json", callback=_writable, help="Write the result to this file.")
]
IbDevice = Annotated[str | None, typer.Option("--disaggregation-ib-device", help=IB_DEVICE_HELP)]
_ConfigFile = Annotated[
    str | None,
    typer.Option(
        "--config",
        metavar="FILE",
        envvar=variable("config"),
        show_envvar=False,
        is_eager=True,  # so that its callback runs before any other flag looks for its default
        callback=load_defaults,
        help="A YAML file of settings. Flags override PDSERVE_* variables, which override the file.",
    ),
]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _keyword(name: str, default: object, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _options(
    group: type, field: dataclasses.Field[Any], kind: Any, is_hidden: bool
) -> Iterator[inspect.Parameter]:
    spec: Setting = field.metadata["setting"]
    panel = (group.__doc__ or "").splitlines()[0]

    def check(value: Any) -> Any:
        if not spec.allows(value):
            raise typer.BadParameter(f"it must be {spec.limits}")
        return value

    option = typer.Option(
        flag(field.name),
        *spec.aliases,
        help=f"{spec.help} {spec.limits.capitalize()}." if spec.limits else spec.help,
        callback=check if spec.limits else None,
        hidden=spec.hidden or is_hidden,
        rich_help_panel=panel,
    )
    yield _keyword(field.name, field.default, Annotated[kind, option])
    if spec.secret:
        name = field.name + FILE_SUFFIX
        option = typer.Option(flag(name), help=f"Read {flag(field.name)} from a file.", rich_help_panel=panel)
        yield _keyword(name, None, Annotated[str | None, option])


def with_settings(command: Callable[..., None], unlisted: Collection[str] = ()) -> Callable[..., None]:
    """Replace each parameter whose type is a settings dataclass by that class's flags, and add --config.

    Fields of one name share a flag. A parameter of the command's own takes the place of a field's flag.
    `unlisted` names fields that do nothing for this command: they are accepted, and left out of its help.
    A parameter named `given` gets the names of the settings that were not left to their defaults,
    and one named `context` gets Typer's.
    Typer's only public way to declare a flag is a function's signature, so one is built here.
    """
    parameters = inspect.signature(command).parameters
    groups = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation)
    }
    own = {name: parameter for name, parameter in parameters.items() if name not in groups}
    exposed = {name: parameter.replace(kind=parameter.KEYWORD_ONLY) for name, parameter in own.items()}
    exposed.pop("given", None)
    secrets = set()
    for group in groups.values():
        kinds = typing.get_type_hints(group)
        for field in dataclasses.fields(group):
            for option in _options(group, field, kinds[field.name], field.name in unlisted):
                exposed.setdefault(option.name, option)
            if field.metadata["setting"].secret:
                secrets.add(field.name)
    exposed["config_file"] = _keyword("config_file", None, _ConfigFile)
    exposed["context"] = _keyword("context", inspect.Parameter.empty, typer.Context)

    @functools.wraps(command)
    def run(context: typer.Context, **flags: Any) -> None:
        values = read_secrets(context, flags, secrets)
        values["context"] = context
        values["given"] = {n for n in flags if not has_source(context, n, "DEFAULT")} - {"config_file"}
        settings = {
            name: group(**{field.name: values[field.name] for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**{name: values[name] for name in own}, **settings)

    run.__signature__ = inspect.Signature(list(exposed.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {name: parameter.annotation for name, parameter in exposed.items()}
    return run


def as_command_line(*settings: Any) -> tuple[list[str], dict[str, str]]:
    """Flags and environment that give a child process these settings. Secrets stay off the command line."""
    flags: list[str] = []
    environment: dict[str, str] = {}
    for group in settings:
        for field in dataclasses.fields(group):
            value = getattr(group, field.name)
            if value == field.default:
                continue
            if field.metadata["setting"].secret:
                environment[variable(field.name)] = str(value)
            else:
                flags.append(flag(field.name) if value is True else f"{flag(field.name)}={value}")
    return flags, environment
