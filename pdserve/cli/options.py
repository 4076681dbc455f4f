"""Flags generated from settings dataclasses, and the way back from settings to a child's flags."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

import typer

from pdserve.common.settings import Setting


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "PDSERVE_" + name.upper()


def _option(group: type, field: dataclasses.Field[Any]) -> inspect.Parameter:
    spec: Setting = field.metadata["setting"]
    option = typer.Option(
        flag(field.name),
        *spec.aliases,
        help=spec.help,
        min=spec.minimum,
        max=spec.maximum,
        envvar=variable(field.name),
        show_envvar=False,
        rich_help_panel=(group.__doc__ or "").splitlines()[0],
    )
    kind = typing.get_type_hints(group)[field.name]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=Annotated[kind, option]
    )


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter whose type is a settings dataclass by that class's flags.

    Fields of one name share a flag. A parameter of the command's own takes the place of a field's flag.
    """
    parameters = inspect.signature(command).parameters
    groups = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation)
    }
    own = {name: parameter for name, parameter in parameters.items() if name not in groups}
    exposed = {name: parameter.replace(kind=parameter.KEYWORD_ONLY) for name, parameter in own.items()}
    for group in groups.values():
        for field in dataclasses.fields(group):
            exposed.setdefault(field.name, _option(group, field))

    @functools.wraps(command)
    def run(**values: Any) -> None:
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
