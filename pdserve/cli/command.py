"""What all commands share: help as plain text, and one line for a mistake on the command line."""

import importlib
import os
import re
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from pdserve.cli.settings.sources import all_options, nearest, origin_of, own_name
from pdserve.common.errors import UsageError
from pdserve.models.shapes import SHAPES

# Older Typers raise Click's exceptions; newer ones raise those of their own copy of Click.
click_errors = importlib.import_module(typer.BadParameter.__module__)

# Our names for flags of vLLM, and of vLLM's and SGLang's serving benchmarks.
OUR_NAMES = {
    "--max-model-len": "--context-length",
    "--gpu-memory-utilization": "--mem-fraction-static",
    "--max-num-seqs": "--max-running-requests",
    "--max-num-batched-tokens": "--chunked-prefill-size",
    "--block-size": "--page-size",
    "--enforce-eager": "--disable-cuda-graph",
    "--no-enable-prefix-caching": "--disable-radix-cache",
    "--enable-expert-parallel": "--ep-size",
    "--speculative-config": "--speculative-algorithm",
    "--kv-transfer-config": "--disaggregation-transfer-backend",
    "-tp": "--tp-size",
    "-pp": "--pp-size",
    "--tokenizer": "--tokenizer-path",
    "--num-prompts": "--num-requests",
    "--random-input-len": "--input-len",
    "--random-output-len": "--output-len",
    "--max-concurrency": "--concurrency",
    "--host": "--url",
    "--port": "--url",
}
ALWAYS_ON = ("--enable-prefix-caching", "--enable-chunked-prefill")
ADVICE = {  # by command, and the start of a flag
    ("up", "--disaggregation-mode"): "set the number of workers with --prefill, --decode and --colocated",
    ("router", "--model"): "a router learns the model from its workers, so give it to `pdserve worker`",
}
# As in SGLang and vLLM, these take several words. Each word that follows is theirs if it has this text in it.
LIST_FLAGS = {"--lora-paths": "=", "--lora-modules": "=", "--lora-target-modules": "proj"}


def _join_lists(args: list[str]) -> list[str]:
    """Give each of `LIST_FLAGS` all of its values as one, with commas between them."""
    rest, lists, index = [], dict[str, list[str]](), 0
    while index < len(args):
        (flag, _, value), index = args[index].partition("="), index + 1
        if flag not in LIST_FLAGS or not (value or args[index:]):
            rest.append(args[index - 1])
            continue
        values = [value] if value else []
        while args[index:] and args[index][:1] != "-" and (not values or LIST_FLAGS[flag] in args[index]):
            values.append(args[index])
            index += 1
        lists.setdefault(flag, []).extend(values)
    return [*(f"{flag}={','.join(values)}" for flag, values in lists.items()), *rest]


class CommandGroup(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Typer would cut each summary short."""
        with formatter.section("Commands"):
            formatter.write_dl([(name, each.get_short_help_str(200)) for name, each in self.commands.items()])

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = [name for each in self.get_params(ctx) for name in each.opts]
        if args and args[0].startswith("-") and args[0] not in known:
            raise UsageError(f"`{ctx.command_path}` has no {args[0]}: name a command first, or give --help")
        return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (name := args[0]) not in self.commands:
            near = "up MODEL" if name == "serve" else nearest(name, self.commands, 0.6)
            remedy = (
                f"did you mean `{ctx.command_path} {near}`?" if near else f"give {', '.join(self.commands)}"
            )
            raise UsageError(f"`{ctx.command_path}` has no command {name}: {remedy}")
        return super().resolve_command(ctx, args)


class Command(TyperCommand):
    allow_extra_args = True  # so that they are refused here, in our own words

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List flags as text under headings. Typer's tables cut long flags short in a usual terminal."""
        ctx.default_map = None  # or `--config FILE --help` would show the file's secrets as defaults
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                names = re.sub(r"list\[(.*)\]| range\b", r"\1", record[0])
                title = getattr(parameter, "rich_help_panel", None) or usual
                sections.setdefault(title, []).append((names, record[1]))
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        see_help = f"see `{ctx.command_path} --help`"
        try:
            extra = super().parse_args(ctx, _join_lists(args))
        except typer.BadParameter as error:
            given: Any = error.param
            complaint = error.message.removeprefix("Value error, ").replace("Input should", "it should")
            if origin := origin_of(ctx, given.name):
                raise UsageError(f"{origin} is not valid: {complaint.rstrip('.')}") from None
            name = given.opts[0] if given.param_type_name == "option" else given.metavar or given.name
            problem = f"is not valid ({complaint.rstrip('.')})" if complaint else "is missing"
            raise UsageError(f"{name} {problem}: {see_help}") from None
        except click_errors.NoSuchOption as error:
            flag = error.option_name
            if not flag.startswith("--"):  # Click reads -tp as -t and -p
                flag = next((word.partition("=")[0] for word in args if word.startswith(flag)), flag)
            remedy = self._instead_of(ctx, flag) or f"leave it out, or {see_help}"
            raise UsageError(f"`{ctx.command_path}` has no {flag}: {remedy}") from None
        except click_errors.BadOptionUsage as error:
            raise UsageError(f"{str(error).rstrip('.')}: {see_help}") from None
        if extra:
            raise UsageError(f"{extra[0]} follows no flag: {self._flag_for(extra[0]) or see_help}")
        return extra

    @property
    def _listed(self) -> list[str]:
        return [name for each in self.params if not getattr(each, "hidden", False) for name in each.opts]

    def _flag_for(self, word: str) -> str | None:
        is_model_or_url = "/" in word or word.lower() in SHAPES or os.path.isdir(word)
        if not is_model_or_url or any(each.param_type_name == "argument" for each in self.params):
            return None
        flag = "--url" if "://" in word else "--model-path"
        return f"did you mean {flag} {word}?" if flag in self._listed else None

    def _instead_of(self, ctx: Any, flag: str) -> str | None:
        for (command, start), advice in ADVICE.items():
            if own_name(ctx) == (command,) and flag.startswith(start):
                return advice
        if OUR_NAMES.get(flag) in self._listed:
            return f"use {OUR_NAMES[flag]}"
        opposite = re.sub(r"^--(enable|no-disable)-", "--disable-", flag)
        if opposite in self._listed or flag in ALWAYS_ON:
            return "it is on by default, so leave it out"
        if flag.replace("--disable-", "--enable-", 1) in self._listed:
            return "it is off by default, so leave it out"
        if owners := [
            " ".join(name) for name, options in all_options(ctx).items() if name and flag[2:] in options
        ]:
            return f"leave it out, since it is only for {', '.join(f'`{name}`' for name in owners)}"
        near = nearest(flag.removeprefix("--"), [name.removeprefix("--") for name in self._listed], 0.75)
        return near and f"did you mean --{near}?"
