"""Qwen3-Coder, Qwen3.5 and Nemotron 3: <tool_call><function=f><parameter=key>value</parameter>...."""

from pdserve.api.formats.base import ModelClues
from pdserve.api.formats.calls.family import LayoutFormat
from pdserve.api.formats.calls.syntax import CallLayout
from pdserve.api.formats.calls.tag_arguments import TagArguments

LAYOUT = CallLayout(
    section_open="<tool_call>\n",
    call_open="<function=",
    name_close=">\n",
    arguments=TagArguments(
        "<parameter=", ">", "</parameter>", padding="\n", separator="\n", python_words=True
    ),
    call_close="</function>",
    section_close="\n</tool_call>",
    separator="\n",
    section_per_call=True,
)


class QwenXmlFormat(LayoutFormat):
    names = ("qwen3_coder", "qwen3_xml", "step3p5")
    reasoning_names = ("nemotron_3", "nemotron_v3", "step3p5")
    markers = ("<tool_call>", "</tool_call>")

    def recognises(self, model: ModelClues) -> bool:
        return all(tag in model.template for tag in ("<tool_call>", "<function=", "<parameter="))


FORMATS = [QwenXmlFormat(LAYOUT)]
