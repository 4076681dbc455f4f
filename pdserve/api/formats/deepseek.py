"""DeepSeek. V3, R1 and V3.1 write JSON between special tokens; V3.2 and V4 write tags, called DSML."""

from importlib.resources import files
from typing import Any

from pdserve.api.formats.base import ModelClues, TemplateMessage
from pdserve.api.formats.calls.family import LayoutFormat
from pdserve.api.formats.calls.json_arguments import JsonArguments
from pdserve.api.formats.calls.syntax import CallLayout
from pdserve.api.formats.calls.tag_arguments import TagArguments

SECTION, SECTION_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, SEPARATOR, CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
DSML = "｜DSML｜"

V31 = CallLayout(CALL, SEPARATOR, JsonArguments(), CALL_END, SECTION, SECTION_END)
V3 = CallLayout(
    f"{CALL}function{SEPARATOR}",
    "\n```json\n",
    JsonArguments(),
    CALL_END,
    SECTION,
    SECTION_END,
    "\n",
    fence="\n```",
)


class DeepSeekJsonFormat(LayoutFormat):
    markers = (SECTION, SECTION_END, CALL, SEPARATOR, CALL_END)
    reasoning_names = ("deepseek-v3", "deepseek_v3")
    thinking_switches = ("thinking",)

    def __init__(self, names: tuple[str, ...], layout: CallLayout) -> None:
        super().__init__(layout)
        self.names = names

    def recognises(self, model: ModelClues) -> bool:
        # R1's distilled models have its template, but not its tokens.
        is_deepseek = model.has_token(SECTION) or model.model_type.startswith("deepseek")
        return (
            is_deepseek and SECTION in model.template and ("```json" in model.template) == (self.layout is V3)
        )

    def history(
        self, messages: list[TemplateMessage], tools: list[dict[str, Any]], model: ModelClues
    ) -> list[TemplateMessage]:
        """We write earlier calls: the templates disagree on the type of arguments, and some drop calls."""
        return super().history([self.calls_as_text(message) for message in messages], tools, model)


class DsmlFormat(LayoutFormat):
    markers = (DSML,)
    reasoning_names = ("deepseek-v3", "deepseek_v3", "deepseek-v4", "deepseek_v4")
    thinking_switches = ("thinking",)

    def __init__(self, version: str, section: str) -> None:
        arguments = TagArguments(
            opener=f'<{DSML}parameter name="',
            key_close='" string="true">',
            json_key_close='" string="false">',
            value_close=f"</{DSML}parameter>",
            separator="\n",
        )
        layout = CallLayout(
            section_open=f"<{DSML}{section}>\n",
            call_open=f'<{DSML}invoke name="',
            name_close='">\n',
            arguments=arguments,
            call_close=f"</{DSML}invoke>\n",
            section_close=f"</{DSML}{section}>",
        )
        super().__init__(layout)
        self.names = (f"deepseek{version}", f"deepseek_{version}")
        template = files(__package__).joinpath("deepseek_dsml.jinja").read_text(encoding="utf-8")
        self.fallback_template = f'{{%- set section = "{section}" -%}}{template}'
        self._is_v32 = version == "v32"

    def recognises(self, model: ModelClues) -> bool:
        if model.template:
            return DSML in model.template and ("function_calls" in model.template) == self._is_v32
        # V3.2's first checkpoints have V3's type.
        is_early = self._is_v32 and model.model_type == "deepseek_v3" and model.has_token(DSML)
        return is_early or model.model_type in self.names


FORMATS = [
    DeepSeekJsonFormat(("deepseekv3", "deepseek_v3"), V3),
    DeepSeekJsonFormat(("deepseekv31", "deepseek_v31"), V31),
    DsmlFormat("v32", "function_calls"),
    DsmlFormat("v4", "tool_calls"),
]
