"""From a Messages request to a `Conversation`."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec

from pdserve.api.conversation import Conversation, PastCall, Turn
from pdserve.api.formats.calls.wrapping import needs_wrapping, wrapped
from pdserve.api.images.parts import ImagePart, join_parts, refuse_other_media
from pdserve.api.prompting.jobs import json_grammar
from pdserve.api.prompting.lark import arguments_schema
from pdserve.api.protocols.anthropic.schemas import (
    AnthropicBlock,
    AnthropicOutputConfig,
    AnthropicThinking,
    AnthropicTool,
    AnthropicToolChoice,
    MessagesRequest,
)
from pdserve.api.protocols.anthropic.signatures import carried_reasoning
from pdserve.api.schemas.requests import Function
from pdserve.api.schemas.unsupported import refuse_unsupported
from pdserve.common.errors import Refused

CALL_ID_PREFIX = "toolu_"  # templates get an id without it, since some accept only their own form
# Claude Code's first system block. It is meant for billing, and changes with each request, which would defeat
# the prefix cache.
BILLING_BLOCK = "x-anthropic-billing-header:"
HOSTED_FEATURES = ("thread", "container", "mcp_servers", "compaction", "resumption")


def decode_messages(body: MessagesRequest) -> Conversation:
    config = body.output_config or AnthropicOutputConfig()
    _refuse_unserved(body, config)
    turns = _turns(body)
    wanted = config.format or body.output_format
    has_prefill = turns[-1].role == "assistant"
    if has_prefill and (turns[-1].calls or not turns[-1].content):
        raise Refused(400, "A final assistant message is continued, so it needs text and no `tool_use`.")
    if has_prefill and wanted:
        raise Refused(400, "`output_config.format` cannot be combined with a final assistant message.")
    # As on Anthropic's servers, a model thinks only if the request asks for that.
    thinking = body.thinking or AnthropicThinking("adaptive" if config.effort else "disabled")
    if thinking.type == "enabled" and thinking.budget_tokens is None:
        raise Refused(400, "`thinking.budget_tokens` is missing.")
    thinks = thinking.type != "disabled"
    effort = "high" if config.effort in ("xhigh", "max") else config.effort  # templates know three levels
    return Conversation(
        turns=turns,
        # The reply applies `max_tokens`, which may exceed the room that the prompt leaves.
        options=msgspec.structs.replace(
            body, stop=body.stop_sequences or body.stop, max_tokens=None if body.max_tokens else 0
        ),
        output=json_grammar(wanted.schema) if wanted else None,
        tools=[_function(tool) for tool in body.tools or ()],
        **_tool_choice(body.tool_choice or AnthropicToolChoice("auto")),
        thinking=thinks,
        effort=effort if thinks else None,
        thinking_budget=thinking.budget_tokens if thinks else None,
        continue_final_message=has_prefill,
        template_variables=body.chat_template_kwargs or {},
    )


def _refuse_unserved(body: MessagesRequest, config: AnthropicOutputConfig) -> None:
    refuse_unsupported(body)
    for name in HOSTED_FEATURES:
        if getattr(body, name):
            raise Refused(400, f"`{name}` is not supported.", name)
    if config.task_budget:
        raise Refused(400, "`output_config.task_budget` is not supported.")
    if body.n not in (None, 1):
        raise Refused(400, "`n` is not supported: a request gets one message.")
    for edit in (body.context_management and body.context_management.edits) or ():
        if not (edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})):
            raise Refused(400, f"The `context_management` edit {edit.type[:60]!r} is not supported.")


def _function(tool: AnthropicTool) -> Function:
    if tool.type not in (None, "custom"):
        raise Refused(
            400, f"The tool type {tool.type[:60]!r} is not supported: define tools by their `input_schema`."
        )
    if tool.name is None or tool.input_schema is None:
        raise Refused(400, "Each of the `tools` needs a `name` and an `input_schema`.")
    if tool.defer_loading:
        raise Refused(400, f"`defer_loading` is not supported, and the tool {tool.name!r} sets it.")
    if tool.allowed_callers and "direct" not in tool.allowed_callers:
        raise Refused(400, f"The `allowed_callers` of the tool {tool.name!r} must include `direct`.")
    examples = [f"Example input: {msgspec.json.encode(each).decode()}" for each in tool.input_examples or ()]
    description = "\n".join(filter(None, [tool.description, *examples]))
    function = Function(tool.name, description, tool.input_schema, tool.strict)
    # A call's `input` can only be an object.
    if needs_wrapping(function, lambda _: True):
        return wrapped(function)
    if arguments_schema(function).get("type") != "object":
        function.parameters = {**tool.input_schema, "type": "object"}
    return function


def _tool_choice(choice: AnthropicToolChoice) -> dict[str, Any]:
    if choice.type != "tool":
        mode = "required" if choice.type == "any" else choice.type
        return {"tool_choice": mode, "parallel_calls": not choice.disable_parallel_tool_use}
    if choice.name is None:
        raise Refused(400, "`tool_choice.name` is missing.")
    return {"tool_choice": "required", "allowed_tools": [choice.name], "parallel_calls": False}


def _turns(body: MessagesRequest) -> list[Turn]:
    """Neighbouring messages of one role are one turn.

    Many templates take a system message only at the start, so a later one joins the user's turn.
    """
    system = [text for text in _texts(body.system, "`system`") if not text.startswith(BILLING_BLOCK)]
    messages = body.messages
    first = next((i for i, message in enumerate(messages) if message.role != "system"), len(messages))
    system += [text for message in messages[:first] for text in _texts(message.content, "a system message")]
    turns: list[Turn] = []
    tool_names: dict[str | None, str] = {}  # by call id
    for is_assistant, group in groupby(messages[first:], lambda message: message.role == "assistant"):
        blocks = [block for message in group for block in _blocks(message.content)]
        if is_assistant:
            turns.append(_assistant_turn(blocks))
            tool_names.update((call.id, call.name) for call in turns[-1].calls)
        else:
            turns += _user_turns(blocks, tool_names)
    if turns and turns[-1] == Turn("assistant"):
        turns.pop()  # an empty prefill
    if not turns:
        raise Refused(400, "`messages` needs a user message.")
    return [Turn("system", "\n".join(system)), *turns] if any(system) else turns


def _assistant_turn(blocks: list[AnthropicBlock]) -> Turn:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        if block.type == "thinking":
            try:
                thoughts.append(block.thinking or carried_reasoning(block.signature or ""))
            except ValueError:
                raise Refused(400, "The `signature` of a thinking block is damaged.") from None
        elif block.type == "tool_use":
            if block.id is None or block.name is None:
                raise Refused(400, "A `tool_use` block needs an `id` and a `name`.")
            calls.append(PastCall(block.name, block.input or {}, block.id.removeprefix(CALL_ID_PREFIX)))
        elif block.type != "redacted_thinking":  # only the model that wrote it can read it
            texts.append(_text(block, "an assistant message"))
    return Turn("assistant", "".join(texts), "".join(thoughts) or None, calls)


def _user_turns(blocks: list[AnthropicBlock], tool_names: dict[str | None, str]) -> Iterator[Turn]:
    """The results come first, because templates want them directly after their calls."""
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        call_id = (result.tool_use_id or "").removeprefix(CALL_ID_PREFIX)
        if call_id not in tool_names:
            raise Refused(400, f"The `tool_use_id` {call_id[:60]!r} is that of no earlier `tool_use` block.")
        if isinstance(result.content, dict):
            raise Refused(400, "The `content` of a `tool_result` is a string or a list of blocks.")
        text, images = join_parts(
            (_part(each, "a `tool_result`") for each in _blocks(result.content)), "tool"
        )
        text = f"Error: {text}" if result.is_error else text
        yield Turn("tool", text, call_id=call_id, name=tool_names[call_id], images=images)
    parts = [_part(block, "a user message") for block in blocks if block.type != "tool_result"]
    if any(parts) or not results:
        text, images = join_parts(parts, "user")
        yield Turn("user", text, images=images)


def _part(block: AnthropicBlock, place: str) -> str | ImagePart:
    if block.type != "image":
        return _text(block, place)
    match block.source:
        case {"type": "base64", "data": str(given)} | {"type": "url", "url": str(given)} if given:
            return ImagePart(given)
    raise Refused(400, "An image block needs a `source` of type `base64` with `data`, or `url` with `url`.")


def _blocks(content: str | list[AnthropicBlock] | None) -> list[AnthropicBlock]:
    return [AnthropicBlock("text", content)] if isinstance(content, str) else content or []


def _texts(content: str | list[AnthropicBlock] | None, place: str) -> list[str]:
    return [_text(block, place) for block in _blocks(content)]


def _text(block: AnthropicBlock, place: str) -> str:
    if block.type != "text":
        refuse_other_media(block.type, None)
        raise Refused(400, f"A block of type {block.type[:60]!r} is not supported in {place}.")
    if block.text is None:
        raise Refused(400, f"A text block in {place} has no `text`.")
    return block.text
