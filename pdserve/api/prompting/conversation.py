"""From a chat request to the text of its prompt."""

from typing import Any

import msgspec

from pdserve.api.http.json_size import check_json_size
from pdserve.api.output.tool_calls import HERMES
from pdserve.api.prompting.jobs import JobPlanner
from pdserve.api.prompting.tools import inline_tools, knows_tools, tool_format
from pdserve.api.protocols.schemas import UNSUPPORTED_IN_MESSAGES, ChatMessage, ChatRequest, ToolCall
from pdserve.api.protocols.unsupported import turns_reasoning_off
from pdserve.common.errors import Refused


def render_prompt(body: ChatRequest, planner: JobPlanner) -> str:
    planner.model.vocabulary.require_tokenizer()
    tools = msgspec.to_builtins(body.tools or []) if body.tool_choice != "none" else []
    templates = planner.model.templates
    template = templates.source(bool(tools))
    _check_arguments_size(body.messages)
    messages = [_for_template(message, "developer" in template) for message in body.messages]
    if not knows_tools(template):
        layout = tool_format(planner.config.tool_call_parser, template) or HERMES
        messages = inline_tools(messages, tools, layout)
    continue_final = bool(body.continue_final_message)
    if continue_final and body.add_generation_prompt:
        message = "`continue_final_message` and `add_generation_prompt` exclude each other."
        raise Refused(400, message, "continue_final_message")
    variables = {
        "add_generation_prompt": not continue_final and body.add_generation_prompt is not False,
        **_reasoning_variables(body, template),
        **(body.chat_template_kwargs or {}),
    }
    if tools:
        variables["tools"] = tools
    if body.documents:
        if "documents" not in template:
            raise Refused(400, "This model's chat template takes no `documents`.", "documents")
        variables["documents"] = body.documents
    return templates.render(messages, variables, continue_final)


def _check_arguments_size(messages: list[ChatMessage]) -> None:
    """Earlier calls' arguments are JSON inside strings, which the check of the body could not see."""
    given = (call.function.arguments for message in messages for call in message.tool_calls or ())
    check_json_size(",".join(text for text in given if isinstance(text, str)).encode(errors="replace"))


def _reasoning_variables(body: ChatRequest, template: str) -> dict[str, Any]:
    is_off = any(turns_reasoning_off(getattr(body, name)) for name in ("thinking", "reasoning"))
    effort = "none" if is_off and body.reasoning_effort is None else body.reasoning_effort
    if effort is None:
        return {}
    if "reasoning_effort" not in template and "enable_thinking" not in template and effort != "none":
        raise Refused(400, "This model's chat template takes no `reasoning_effort`.", "reasoning_effort")
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


def _for_template(message: ChatMessage, knows_developer: bool) -> dict[str, Any]:
    for name in UNSUPPORTED_IN_MESSAGES:
        if getattr(message, name):
            raise Refused(400, f"`{name}` in a message is not supported.", "messages")
    content = message.content or ""
    if isinstance(content, list):
        for part in content:
            if part.type != "text" or part.text is None:
                problem = f"Content parts must be text; this one has type {part.type[:40]!r} and no `text`."
                raise Refused(400, problem, "messages")
        content = "\n".join(part.text or "" for part in content)
    fields = {
        "role": "system" if message.role == "developer" and not knows_developer else message.role,
        "content": content,
        "name": message.name,
        "reasoning_content": message.reasoning or message.reasoning_content,
        "tool_calls": [_call_for_template(call) for call in message.tool_calls or ()] or None,
        "tool_call_id": message.tool_call_id,
    }
    return {key: value for key, value in fields.items() if value is not None}


def _call_for_template(call: ToolCall) -> dict[str, Any]:
    """Clients send arguments as JSON text, and templates expect an object."""
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments)
        except msgspec.DecodeError:
            message = f"The arguments of an earlier call of {call.function.name[:128]!r} are not JSON."
            raise Refused(400, message, "messages") from None
    named = {} if call.id is None else {"id": call.id}
    return {**named, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
