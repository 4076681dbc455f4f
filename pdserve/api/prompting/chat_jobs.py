"""From a conversation to its samples: the prompt, the grammar, and the readers of the replies."""

from functools import partial

import msgspec

from pdserve.api.conversation import Conversation
from pdserve.api.formats import ChosenFormats
from pdserve.api.formats.base import ReasoningState, ReplyRules
from pdserve.api.formats.json_calls import UNKNOWN
from pdserve.api.output.reader import ReplyReader
from pdserve.api.output.sample import OutputSample
from pdserve.api.prompting.jobs import JobPlanner, PromptSpec, one_grammar
from pdserve.api.prompting.lark import LarkBuilder
from pdserve.api.prompting.rendering import render_prompt
from pdserve.api.schemas.requests import Function
from pdserve.common.errors import Refused
from pdserve.common.request import Grammar


def plan_conversation(conversation: Conversation, planner: JobPlanner) -> list[OutputSample]:
    """The conversation's `n` samples. Read each with its `take_events`."""
    vocabulary, options = planner.model.vocabulary, conversation.options
    prompt = render_prompt(conversation, planner.model)
    formats = planner.model.formats(bool(conversation.shown_tools))
    calls, reasoning = formats.calls, formats.reasoning
    state = _reasoning_state(conversation, formats, prompt, planner.config.reasoning_parser)
    rules = _rules(conversation, formats, state, planner.longest_request)
    tags = [formats.framing.think_open, formats.framing.think_close]
    grammar = _grammar(
        formats, rules, partial(LarkBuilder, vocabulary, [*calls.markers, *formats.framing.markers, *tags])
    )

    if calls.translates_schemas and (rules.forced or rules.binds_calls):
        # What llguidance would refuse as a response_format is refused here too, and not left unenforced.
        lark = LarkBuilder(vocabulary, ())
        schemas = [lark.json(rules.schema_of(function)) for function in rules.functions]
        planner.grammars[lark.grammar(" | ".join(schemas))] = "tools"

    # A reply that a grammar keeps from reasoning is all answer, even if it starts like a tag.
    all_answer = rules.state == "closed" and (rules.forced or rules.output is not None)
    splitting = reasoning if conversation.separate_reasoning else None
    if splitting and all_answer and not splitting.always_parsed:
        splitting = None
    visible = [*(calls.markers if rules.functions else ())]
    if splitting:
        visible += tags
        if splitting.always_parsed or not vocabulary.ids_of([splitting.think_open]):
            visible += splitting.markers  # the tags are made of them
    stop_ids = [] if options.ignore_eos else sorted(vocabulary.ids_of(calls.stop_markers))
    if grammar != rules.output:  # the options' own grammar is part of it
        options = msgspec.structs.replace(options, json_schema=None, regex=None, ebnf=None)
    else:
        grammar = conversation.output
    spec = PromptSpec(
        prompt,
        options,
        add_special_tokens=conversation.add_special_tokens,
        logprobs=conversation.logprobs,
        grammar=grammar,
        visible_tokens=vocabulary.ids_of(visible),
        stop_token_ids=stop_ids,
        images=conversation.images,
    )
    samples = planner.samples([spec])
    new_parser = partial(calls.call_parser, rules.functions) if rules.functions else None
    if splitting or new_parser:
        for sample in samples:
            splitter = splitting.reasoning_splitter(state) if splitting else None
            sample.reader = ReplyReader(splitter, new_parser, calls.call_openers, rules.parallel)
    return samples


def _reasoning_state(
    conversation: Conversation, formats: ChosenFormats, prompt: str, parser: str
) -> ReasoningState:
    if formats.reasoning is None and not formats.framing.reasons(formats.clues):
        return "closed"
    prefill = ""
    if conversation.continue_final_message:
        # Templates trim a message, and some move its reasoning, so the prompt may end with only a part.
        content, close = conversation.turns[-1].content.strip(), formats.framing.think_close
        prompt = prompt.rstrip()
        prefill = content if prompt.endswith(content) else content.rpartition(close)[2].strip()
        prompt = prompt.removesuffix(prefill)
    state = formats.framing.reasoning_state(prompt, prefill)
    # This parser's name says that the model starts reasoning without writing the tag.
    return "open" if state == "undecided" and parser in ("deepseek-r1", "deepseek_r1") else state


def _callable(conversation: Conversation) -> list[Function]:
    functions, allowed = conversation.shown_tools, conversation.allowed_tools
    names = {function.name for function in functions}
    if len(names) < len(functions):
        raise Refused(400, "Two tools have the same name.", "tools")
    if allowed is not None and conversation.tool_choice != "none":
        if not names.issuperset(allowed):
            raise Refused(400, "`tool_choice` asks for a tool that is not in `tools`.", "tool_choice")
        functions = [function for function in functions if function.name in allowed]
    if conversation.tool_choice == "required" and not functions:
        raise Refused(400, "`tool_choice` asks for a tool that is not in `tools`.", "tool_choice")
    return functions


def _rules(
    conversation: Conversation, formats: ChosenFormats, state: ReasoningState, longest_request: int
) -> ReplyRules:
    functions, forced = _callable(conversation), conversation.tool_choice == "required"
    if functions and not forced and formats.calls is UNKNOWN:
        message = "This model's format of tool calls is not known: set --tool-call-parser, or force a call."
        raise Refused(400, message, "tool_choice")
    is_subset = 0 < len(functions) < len(conversation.tools)
    binds_calls = is_subset or any(function.strict for function in functions)
    output, budget = one_grammar(conversation.options, conversation.output), conversation.thinking_budget
    asked = conversation.wants_thinking
    may_reason = state == "open" or (bool(budget) if asked is None else asked)
    if (forced or output) and not (may_reason and formats.reasoning):
        state = "closed"
    if state == "closed" or (budget is not None and budget >= longest_request):
        budget = None
    return ReplyRules(functions, forced, binds_calls, conversation.parallel_calls, output, state, budget)


def _grammar(formats: ChosenFormats, rules: ReplyRules, new_lark: "partial[LarkBuilder]") -> Grammar | None:
    if not (rules.forced or rules.binds_calls or rules.output or rules.budget is not None):
        return None
    framing = formats.framing
    if rules.state == "closed" and not rules.functions and not framing.always_parsed:
        return rules.output
    lark = new_lark()
    return lark.grammar(framing.reply_rule(lark, rules, formats.calls.answer_rule(lark, rules)))
