"""Each model family's format of reasoning and tool calls. A file here adds its own by listing `FORMATS`."""

import importlib
import pkgutil
from dataclasses import dataclass

from pdserve.api.formats.base import ModelClues, ModelFormat
from pdserve.api.formats.hermes import HERMES
from pdserve.api.formats.json_calls import UNKNOWN

_MODULES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
ALL_FORMATS: list[ModelFormat] = sorted(
    (each for module in _MODULES for each in getattr(module, "FORMATS", ())), key=lambda each: -each.priority
)
TOOL_CALL_PARSERS = sorted({name for each in ALL_FORMATS for name in each.names})
REASONING_PARSERS = sorted({name for each in ALL_FORMATS for name in each.reasoning_names})


@dataclass(frozen=True)
class ChosenFormats:
    """The two are one family's, unless a flag overrides one."""

    clues: ModelClues
    calls: ModelFormat
    reasoning: ModelFormat | None

    @property
    def framing(self) -> ModelFormat:
        """Whose reasoning tags the model writes, whether or not they are parsed."""
        return self.reasoning or self.calls


def choose_formats(model: ModelClues, tool_call_parser: str, reasoning_parser: str) -> ChosenFormats:
    recognised = [each for each in ALL_FORMATS if each.recognises(model)]
    # A template that has no place for tools is told to use Hermes's format.
    own = recognised[0] if recognised else UNKNOWN if model.knows_tools else HERMES
    # Several generations of a family may share a name, so those that recognise the model come first.
    candidates = [*recognised, *ALL_FORMATS]
    calls = next((each for each in candidates if tool_call_parser in each.names), own)
    if reasoning_parser == "auto":
        reasoning = next((each for each in (calls, own, HERMES) if each.reasons(model)), None)
    else:
        reasoning = next((each for each in candidates if reasoning_parser in each.reasoning_names), None)
    return ChosenFormats(model, calls, reasoning)
