"""Where a setting comes from: a flag, else a PDSERVE_* variable, else the --config file.

One environment and one file may serve several commands, so a name is wrong only if no command has it.
"""

import difflib
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import typer

from pdserve.common.errors import UsageError

PREFIX = "PDSERVE_"
CONFIG = "config_file"  # the parameter behind --config
FILE_SUFFIX = "_file"

# Kubernetes describes each Service in variables named after it, such as PDSERVE_PORT=tcp://10.0.0.1:80.
_SERVICE_LINK = re.compile(r".*_(SERVICE_(HOST|PORT)\w*=.*|PORT_\d+_(TCP|UDP|SCTP)\w*=.*|PORT=\w+://.*)")

Options = dict[str, Any]  # a command's typer options, by each of their flags without the dashes


class _Given(NamedTuple):
    text: str | list[str]
    origin: str


def variable(name: str) -> str:
    return PREFIX + name.upper().replace("-", "_")


def _options(command: Any) -> Options:
    return {name[2:]: option for option in command.params for name in option.opts if name.startswith("--")}


def _commands(command: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Options]]:
    yield path, _options(command)
    for name, child in getattr(command, "commands", {}).items():
        yield from _commands(child, (*path, name))


def all_options(context: typer.Context) -> dict[tuple[str, ...], Options]:
    return dict(_commands(context.find_root().command))


def own_name(context: typer.Context) -> tuple[str, ...]:
    return tuple(context.command_path.removeprefix(context.find_root().command_path).split())


def complaint(error: typer.BadParameter) -> str:
    return error.message.removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")


def nearest(name: str, known: Collection[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(name, known, 1, cutoff)), None)


def _from_environment(ours: Options, known: Collection[str]) -> dict[str, _Given]:
    given = {}
    for name, text in os.environ.items():
        if not name.startswith(PREFIX) or not text.strip() or _SERVICE_LINK.fullmatch(f"{name}={text}"):
            continue
        key = name.removeprefix(PREFIX).lower().replace("_", "-")
        if key in ours:
            given[ours[key].name] = _Given(text.strip(), name)
        elif key in known:
            continue
        elif near := nearest(key, known, 0.75):
            raise UsageError(f"the variable {name} is not a setting: did you mean {variable(near)}?")
        else:  # an image or a script may have put it there for its own use
            print(f"pdserve: the variable {name} is not a setting, and is ignored", file=sys.stderr)
    return given


def _from_file(
    path: str, here: tuple[str, ...], commands: Mapping[tuple[str, ...], Options]
) -> list[dict[str, _Given]]:
    """What the command's own section gives, and what the top level gives."""
    from pdserve.cli.settings.config_file import read_entries

    ours = commands[here]
    layers: dict[tuple[str, ...], dict[str, _Given]] = {here: {}, (): {}}
    for section, key, text, is_null, place in read_entries(path):
        under = [options for name, options in commands.items() if name[: len(section)] == section]
        if not under:
            names = [" ".join(name) for name, options in commands.items() if "config" in options]
            wrong = " ".join(section)
            raise UsageError(
                f"{place} is under `{wrong}`, which is not a command: did you mean "
                f"`{nearest(wrong, names, 0)}`? Settings for all commands go at the top level"
            )
        known = {name for options in under if "config" in options for name in options} - {"config"}
        if is_null and (*section, *key.split()) in commands:
            continue
        if key not in known:
            whose = f" of `pdserve {' '.join(section)}`" if section else ""
            raise UsageError(
                f"{place}: {key} is not a setting{whose}: did you mean {nearest(key, known, 0)}?"
            )
        if key not in ours or section != here[: len(section)]:
            continue
        if is_null and not (text == "null" and key == "disaggregation-mode"):
            continue
        layer, name = layers[here if section else ()], ours[key].name
        if name in layer and layer[name].text != text:
            raise UsageError(f"{key} is set twice, by {layer[name].origin} and in {place}: keep one")
        layer[name] = _Given(text, f"{key} in {place}")
    return list(layers.values())


def _convert(context: typer.Context, option: Any, given: _Given) -> Any:
    text = given.text
    if option.multiple:
        text = text.replace(",", " ").split() if isinstance(text, str) else text
    elif isinstance(text, list):
        text = ",".join(text)
    try:
        return option.process_value(context, text)
    except typer.BadParameter as error:
        raise UsageError(f"{given.origin} is not valid: {complaint(error)}") from None


def _read_secret(path: str, origin: str) -> str:
    from pdserve.cli.settings.config_file import read_small_file

    secret = read_small_file(path, origin).strip()
    if not secret or "\n" in secret:
        raise UsageError(f"{path} must hold the secret on one line, and nothing else: check {origin}")
    return secret


def resolve(context: typer.Context, flags: Mapping[str, Any], secrets: Collection[str]) -> dict[str, Any]:
    """Every parameter's value. `flags` holds those from the command line, and the defaults."""
    commands, here = all_options(context), own_name(context)
    options = {option.name: option for option in commands[here].values()}
    typed = {
        name: _Given(flags[name], option.opts[0])
        for name, option in options.items()
        if name in flags and getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"
    }
    layers = [typed, _from_environment(commands[here], {key for each in commands.values() for key in each})]
    if config := typed.get(CONFIG) or layers[1].get(CONFIG):
        layers += _from_file(str(config.text), here, commands)

    values = dict(flags)
    for name in options.keys() - typed.keys():
        if given := next((layer[name] for layer in layers if name in layer), None):
            values[name] = _convert(context, options[name], given)
    for name in secrets:
        filed = name + FILE_SUFFIX
        layer = next((layer for layer in layers if name in layer or filed in layer), {})
        if name in layer and filed in layer:
            raise UsageError(f"both {layer[name].origin} and {layer[filed].origin} are given: keep one")
        if name in typed and not values[name].strip():  # an unset shell variable must not open the server
            raise UsageError(f"{typed[name].origin} is empty: give the secret, or leave the flag out")
        if filed in layer:
            values[name] = _read_secret(values[filed], layer[filed].origin)
    return values
