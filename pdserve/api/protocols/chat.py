"""/v1/chat/completions: decodes a request into a `Conversation`, and encodes its events."""

from dataclasses import replace
from typing import Any

from fastapi import Request, Response

from pdserve.api.conversation import Conversation, PastCall, Turn
from pdserve.api.images.parts import ImagePart, join_parts, refuse_other_media
from pdserve.api.model import Model
from pdserve.api.output.events import ArgumentsDelta, CallStart, ReasoningDelta, ReplyEvent, TextDelta, merged
from pdserve.api.output.sample import OutputSample
from pdserve.api.prompting.chat_jobs import plan_conversation
from pdserve.api.prompting.jobs import JobPlanner
from pdserve.api.protocols.openai import OpenAIReply, check_best_of, format_grammar
from pdserve.api.reply import finite
from pdserve.api.routes import ApiProtocol, generate_reply
from pdserve.api.schemas import replies
from pdserve.api.schemas.requests import (
    UNSUPPORTED_IN_MESSAGES,
    ChatMessage,
    ChatRequest,
    ContentPart,
    ImageUrl,
    NamedChoice,
    SubsetChoice,
    ThinkingSwitch,
    TokenizeRequest,
    ToolChoice,
)
from pdserve.common.errors import Refused

TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
IMAGE_PARTS = ("image_url", "input_image", "image")
PROTOCOL = ApiProtocol()


def decode_prompt(body: ChatRequest | TokenizeRequest, model: Model) -> Conversation:
    """The part of a request that shapes its prompt."""
    switches = _switches(body)
    efforts = (body.reasoning_effort, *(switch.effort for switch in switches))
    conversation = Conversation(
        turns=[_turn(message) for message in body.messages or ()],
        tools=[tool.function for tool in body.tools or ()],
        **_tool_choice(body.tool_choice),
        thinking=next((on for switch in switches if (on := _turns_on(switch)) is not None), None),
        effort=next((effort for effort in efforts if effort), None),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=bool(body.continue_final_message),
        add_special_tokens=bool(body.add_special_tokens),
        documents=body.documents,
        template_variables=body.chat_template_kwargs or {},
    )
    asks = conversation.thinking if conversation.effort is None else conversation.effort != "none"
    if asks and not model.can_reason(bool(conversation.shown_tools)):
        name = next(name for name in ("reasoning_effort", "thinking", "reasoning") if getattr(body, name))
        raise Refused(400, f"This model does not reason: its chat template takes no `{name}`.", name)
    return conversation


def decode_chat(body: ChatRequest, model: Model) -> Conversation:
    check_best_of(body)
    if body.echo:
        raise Refused(400, "`echo` is supported by /v1/completions only.", "echo")
    if body.input_ids:
        raise Refused(400, "`input_ids` is not supported here: use /v1/completions.", "input_ids")
    if not shows_reasoning(body) and body.separate_reasoning is False:
        message = "`include_reasoning: false` cannot leave out reasoning that is not separated."
        raise Refused(400, message, "include_reasoning")
    if body.top_logprobs and not body.logprobs:
        raise Refused(400, "`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    budgets = [body.thinking_token_budget, body.max_thinking_tokens]
    budgets += [budget for switch in _switches(body) for budget in (switch.budget_tokens, switch.max_tokens)]
    conversation = decode_prompt(body, model)
    return replace(
        conversation,
        options=body,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        output=format_grammar(body),
        parallel_calls=conversation.parallel_calls and body.parallel_tool_calls is not False,
        thinking_budget=min((budget for budget in budgets if budget not in (None, -1)), default=None),
        separate_reasoning=body.separate_reasoning is not False,
    )


def shows_reasoning(body: ChatRequest) -> bool:
    return body.include_reasoning is not False and not any(switch.exclude for switch in _switches(body))


def _switches(body: ChatRequest | TokenizeRequest) -> list[ThinkingSwitch]:
    given = [ThinkingSwitch(enabled=s) if isinstance(s, bool) else s for s in (body.thinking, body.reasoning)]
    return [switch for switch in given if isinstance(switch, ThinkingSwitch)]


def _turns_on(switch: ThinkingSwitch) -> bool | None:
    if switch.type is not None:
        return switch.type != "disabled"
    if switch.enabled is None and (switch.budget_tokens or switch.max_tokens):
        return True
    return switch.enabled


def _tool_choice(choice: ToolChoice) -> dict[str, Any]:
    if isinstance(choice, NamedChoice):
        return {"tool_choice": "required", "allowed_tools": [choice.function.name], "parallel_calls": False}
    if isinstance(choice, SubsetChoice):
        allowed = choice.allowed_tools
        return {"tool_choice": allowed.mode, "allowed_tools": [tool.function.name for tool in allowed.tools]}
    return {"tool_choice": choice or "auto"}


def _turn(message: ChatMessage) -> Turn:
    for name in UNSUPPORTED_IN_MESSAGES:
        if getattr(message, name):
            raise Refused(400, f"`{name}` in a message is not supported.", "messages")
    content = message.content or message.refusal or ""
    text, images = join_parts([content] if isinstance(content, str) else map(_part, content), message.role)
    return Turn(
        message.role,
        text,
        message.reasoning or message.reasoning_content,
        [PastCall(c.function.name, c.function.arguments or {}, c.id) for c in message.tool_calls or ()],
        message.tool_call_id,
        message.name,
        images,
    )


def _part(part: ContentPart) -> str | ImagePart:
    if part.type in IMAGE_PARTS:
        url = part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url
        if not url:
            raise Refused(400, f"A part of type {part.type!r} needs an `image_url`.", "messages")
        return ImagePart(url)
    refuse_other_media(part.type, "messages")
    text = part.refusal if part.text is None else part.text
    if part.type not in TEXT_PARTS or text is None:
        problem = f"Content parts must be text or images; this one has type {part.type[:40]!r} and no `text`."
        raise Refused(400, problem, "messages")
    return text


def complete_message(sample: OutputSample, with_reasoning: bool) -> dict[str, Any]:
    """A finished sample's message. Call it once: it takes the sample's events."""
    fields = _fields(merged(sample.take_events()), with_reasoning)
    for call in fields.get("tool_calls", ()):
        del call["index"]
    return {"role": "assistant", "content": None, **fields}


def _fields(events: list[ReplyEvent], with_reasoning: bool) -> dict[str, Any]:
    """The fields of a message that the events add to."""
    fields: dict[str, Any] = {}
    for event in events:
        if type(event) is TextDelta:
            fields["content"] = fields.get("content", "") + event.text
        elif type(event) is ReasoningDelta:
            if with_reasoning:
                fields["reasoning_content"] = fields.get("reasoning_content", "") + event.text
        elif type(event) is ArgumentsDelta:
            calls = fields.setdefault("tool_calls", [{"index": event.index, "function": {"arguments": ""}}])
            calls[-1]["function"]["arguments"] += event.text
        elif type(event) is CallStart:
            function = {"name": event.name, "arguments": ""}
            call = {"index": event.index, "id": event.id, "type": "function", "function": function}
            fields.setdefault("tool_calls", []).append(call)
    return fields or {"content": ""}


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    full_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, planner: JobPlanner) -> None:
        super().__init__(body, planner, plan_conversation(decode_chat(body, planner.model), planner))
        self._shows_reasoning = shows_reasoning(body)
        self._introduced = 0  # choices whose role has been streamed
        if body.return_token_ids:
            self.first_fields["prompt_token_ids"] = self.samples[0].job.prompt
        if self.samples[0].reader is not None:
            self.parse = self._delta

    def _delta(self, sample: OutputSample) -> dict[str, Any]:
        """What the newest token adds. Nearly always that is one piece of text, which has a shortcut."""
        if sample.reader is not None and len(pending := sample.reader.pieces) == 1:
            if type(event := pending[0]) is TextDelta:
                del pending[0]
                return {"content": event.text}
            if type(event) is ReasoningDelta and self._shows_reasoning:
                del pending[0]
                return {"reasoning_content": event.text}
        return _fields(sample.take_events(), self._shows_reasoning)

    def usage_details(self) -> dict[str, Any]:
        count = sum(sample.reasoning_tokens for sample in self.samples)
        return {"completion_tokens_details": {"reasoning_tokens": count}}

    def full_choice(self, sample: OutputSample) -> dict[str, Any]:
        return self._choice(sample, "message", complete_message(sample, self._shows_reasoning), 0)

    def chunk_choice(self, sample: OutputSample, piece: Any) -> dict[str, Any]:
        delta = self.plain_choice(piece)["delta"]
        if sample.index >= self._introduced:
            delta = {"role": "assistant", **delta}
        return self._choice(sample, "delta", delta, sample.newest)

    def introductions(self, sample: OutputSample) -> list[dict[str, Any]]:
        """The official client fails on a choice that appears before those with lower indexes."""
        skipped = range(self._introduced, sample.index)
        self._introduced = max(self._introduced, sample.index + 1)
        opening = {"logprobs": None, "finish_reason": None, "delta": {"role": "assistant", "content": ""}}
        return [self.chunk({"index": index, **opening}) for index in skipped]

    def plain_choice(self, piece: Any) -> dict[str, Any]:
        return {"delta": piece if self.parse else {"content": piece}}

    def _choice(self, sample: OutputSample, key: str, message: dict[str, Any], start: int) -> dict[str, Any]:
        choice: dict[str, Any] = {key: message}
        if sample.finish is not None:
            choice["finish_reason"] = sample.end().reason
        if self.with_logprobs:
            entries = [
                {
                    **self._scored(token, score.value),
                    "top_logprobs": [self._scored(*top) for top in score.top],
                }
                for token, score in zip(sample.tokens[start:], sample.logprobs[start:], strict=True)
            ]
            choice["logprobs"] = {"content": entries}
        return choice

    def _scored(self, token: int, value: float) -> dict[str, Any]:
        data = self.vocabulary.token_bytes(token)
        return {"token": self.label(token), "logprob": finite(value), "bytes": list(data)}


@PROTOCOL.route("POST", "/v1/chat/completions", ChatRequest, replies.ChatCompletion, generates=True)
async def chat_completions(request: Request) -> Response:
    """Write the next message of a conversation."""
    return await generate_reply(request, ChatRequest, ChatReply)
