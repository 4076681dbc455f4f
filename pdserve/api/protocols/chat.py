"""/v1/chat/completions."""

import secrets
import string
from typing import Any

from pdserve.api.output import reasoning
from pdserve.api.output.sample import OutputSample
from pdserve.api.output.tool_calls import FORCED, CallPiece
from pdserve.api.prompting.conversation import render_prompt
from pdserve.api.prompting.jobs import JobPlanner, PromptSpec
from pdserve.api.prompting.tools import plan_tool_use, tool_format
from pdserve.api.protocols.openai import OpenAIReply, check_best_of, format_grammar
from pdserve.api.protocols.schemas import ChatRequest
from pdserve.api.reply import finite
from pdserve.common.errors import Refused

CALL_ID_LENGTH = 9  # Mistral's templates accept nothing but nine letters and digits


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    full_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, planner: JobPlanner) -> None:
        check_best_of(body)
        if body.echo:
            raise Refused(400, "`echo` is supported by /v1/completions only.", "echo")
        if body.input_ids:
            raise Refused(400, "`input_ids` is not supported here: use /v1/completions.", "input_ids")
        if body.include_reasoning is False and body.separate_reasoning is False:
            message = "`include_reasoning: false` cannot leave out reasoning that is not separated."
            raise Refused(400, message, "include_reasoning")
        if body.top_logprobs and not body.logprobs:
            raise Refused(400, "`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        prompt = render_prompt(body, planner)
        template = planner.model.templates.source(bool(body.tools))
        layout, answer = tool_format(planner.config.tool_call_parser, template), format_grammar(body)
        tools = plan_tool_use(body, layout, planner.model.vocabulary, answer)
        parser = planner.config.reasoning_parser
        reasons = reasoning.CLOSE in template if parser == "auto" else parser != "none"
        # These grammars constrain the output from its start, which leaves no place for reasoning.
        forced = tools is not None and tools.format is FORCED
        constrained = answer or forced or body.json_schema not in (None, "") or body.regex or body.ebnf
        reasons = reasons and body.separate_reasoning is not False and not constrained
        markers = tools.format.markers if tools else []
        markers += [reasoning.OPEN, reasoning.CLOSE] if reasons else []
        spec = PromptSpec(
            prompt,
            body,
            add_special_tokens=bool(body.add_special_tokens),  # the template has written them
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
            grammar=tools.grammar if tools else answer,
            visible_tokens=planner.model.vocabulary.ids_of(markers),
        )
        super().__init__(body, planner, planner.samples([spec]))
        inside = reasoning.starts_in_reasoning("" if body.continue_final_message else parser, prompt)
        self._reasoning = [reasoning.ReasoningParser(inside) for _ in self.samples if reasons]
        self._shows_reasoning = body.include_reasoning is not False
        self._tools = [tools.parser() for _ in self.samples] if tools else []
        self._introduced = 0  # choices whose role has been streamed
        if body.return_token_ids:
            self.first_fields["prompt_token_ids"] = self.samples[0].job.prompt
        if reasons or tools:
            self.parse = self._fields

    def message(self, sample: OutputSample) -> dict[str, Any]:
        """A finished sample's complete message. Call it once: it uses up the sample's parsers."""
        message = {"role": "assistant", "content": None, **self._fields(sample, sample.text)}
        for call in message.get("tool_calls", ()):
            del call["index"]
        return message

    def full_choice(self, sample: OutputSample) -> dict[str, Any]:
        return self._choice(sample, "message", self.message(sample), 0)

    def chunk_choice(self, sample: OutputSample, piece: Any) -> dict[str, Any]:
        delta = self.plain_choice(piece)["delta"]
        if sample.index >= self._introduced:
            delta = {"role": "assistant", **delta}
        return self._choice(sample, "delta", delta, max(0, len(sample.tokens) - 1))

    def introductions(self, sample: OutputSample) -> list[dict[str, Any]]:
        """The official client fails on a choice that appears before those with lower indexes."""
        skipped = range(self._introduced, sample.index)
        self._introduced = max(self._introduced, sample.index + 1)
        opening = {"logprobs": None, "finish_reason": None, "delta": {"role": "assistant", "content": ""}}
        return [self.chunk({"index": index, **opening}) for index in skipped]

    def plain_choice(self, piece: Any) -> dict[str, Any]:
        return {"delta": piece if self.parse else {"content": piece}}

    def _fields(self, sample: OutputSample, text: str) -> dict[str, Any]:
        """The fields of a message that `text` adds to."""
        fields: dict[str, Any] = {}
        last = sample.finish is not None
        if self._reasoning:
            thought, text = self._reasoning[sample.index].feed(text, last)
            if thought and self._shows_reasoning:
                fields["reasoning_content"] = thought
        if self._tools:
            parsed = self._tools[sample.index].feed(text, last)
            text = parsed.content
            if parsed.calls:
                fields["tool_calls"] = [_call(piece) for piece in parsed.calls]
        if text or not fields:
            fields["content"] = text
        return fields

    def _choice(self, sample: OutputSample, key: str, message: dict[str, Any], start: int) -> dict[str, Any]:
        choice: dict[str, Any] = {key: message}
        if sample.finish == "stop" and self._tools and self._tools[sample.index].calls:
            choice["finish_reason"] = "tool_calls"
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


def _call(piece: CallPiece) -> dict[str, Any]:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"index": piece.index, "id": call_id, "type": "function", "function": function}
