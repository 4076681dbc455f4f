"""MiniMax-M2: <minimax:tool_call><invoke name="f"><parameter name="key">value</parameter>...."""

from pdserve.api.formats.base import ModelClues
from pdserve.api.formats.calls.family import LayoutFormat
from pdserve.api.formats.calls.syntax import CallLayout
from pdserve.api.formats.calls.tag_arguments import TagArguments

LAYOUT = CallLayout(
    section_open="<minimax:tool_call>\n",
    call_open='<invoke name="',
    name_close='">\n',
    arguments=TagArguments('<parameter name="', '">', "</parameter>", separator="\n"),
    call_close="</invoke>\n",
    section_close="</minimax:tool_call>",
)


class MiniMaxFormat(LayoutFormat):
    names = ("minimax-m2", "minimax_m2")
    reasoning_names = ("minimax", "minimax_m2")
    markers = ("<minimax:tool_call>", "</minimax:tool_call>")

    def recognises(self, model: ModelClues) -> bool:
        return self.markers[0] in model.template


FORMATS = [MiniMaxFormat(LAYOUT)]
