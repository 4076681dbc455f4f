"""GLM: <tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value>...</tool_call>."""

from pdserve.api.formats.base import ModelClues
from pdserve.api.formats.calls.family import LayoutFormat
from pdserve.api.formats.calls.syntax import CallLayout
from pdserve.api.formats.calls.tag_arguments import TagArguments


class GlmFormat(LayoutFormat):
    """GLM-4.5 and 4.6 put each tag on a line of its own, and later models write no whitespace."""

    markers = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    stop_markers = ("<|observation|>", "<|user|>")
    reasoning_names = ("glm45", "glm47")

    def __init__(self, names: tuple[str, ...], space: str) -> None:
        arguments = TagArguments(
            "<arg_key>", f"</arg_key>{space}<arg_value>", "</arg_value>", separator=space
        )
        super().__init__(CallLayout("<tool_call>", space, arguments, "</tool_call>", separator=space))
        self.names = names

    def recognises(self, model: ModelClues) -> bool:
        if "<arg_key>" not in model.template or "<tool_sep" in model.template:  # Hunyuan has the same tags
            return False
        return ("</arg_key><arg_value>" in model.template) == (not self.layout.separator)


FORMATS = [GlmFormat(("glm47",), ""), GlmFormat(("glm", "glm45"), "\n")]
