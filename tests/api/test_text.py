"""Detokenising, stop strings and templates, against the libraries that define them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from pdserve.api.output.markers import MarkerScanner
from pdserve.api.prompting.templates import ChatTemplates
from pdserve.api.vocabulary import Detokenizer, Vocabulary
from pdserve.common.errors import Refused
from tests.api.scripted import make_card

seeded = settings(derandomize=True, deadline=None, max_examples=200)


def streamed(vocabulary, tokens, hidden=frozenset()):
    text = Detokenizer(vocabulary, hidden)
    return [*map(text.add, tokens), text.flush()]


@pytest.fixture(scope="module")
def vocabulary(small_tokenizer):
    return Vocabulary(make_card(small_tokenizer))


@seeded
@given(tokens=st.lists(st.integers(0, 499)), skip=st.booleans())
def test_any_tokens_decode_as_the_tokenizer_decodes_them(small_tokenizer, vocabulary, tokens, skip):
    pieces = streamed(vocabulary, tokens, vocabulary.special_ids if skip else frozenset())
    assert "".join(pieces) == small_tokenizer.decode(tokens, skip_special_tokens=skip)


def test_a_character_waits_for_its_last_byte(small_tokenizer, vocabulary):
    assert streamed(vocabulary, small_tokenizer.encode("🙂").ids) == ["", "", "", "🙂", ""]


@pytest.mark.parametrize("style", ["replace", "metaspace"])
def test_sentencepiece_continuations_keep_their_spaces(style):
    names = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    tokenizer = Tokenizer(models.BPE({n: i for i, n in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = {
        "replace": [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ],
        "metaspace": [decoders.ByteFallback(), decoders.Metaspace()],
    }
    tokenizer.decoder = decoders.Sequence(steps[style])
    pieces = streamed(Vocabulary(make_card(tokenizer)), tokenizer.encode("ab  a é\n🙂").ids)
    assert "".join(pieces) == " ab  a é\n🙂"


def test_word_level_tokens_are_separated():
    tokenizer = Tokenizer(models.WordLevel({"x": 0, "y": 1}, "x"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    assert streamed(Vocabulary(make_card(tokenizer)), [0, 1]) == [" x", " y", ""]


def test_a_saved_truncation_does_not_cut_prompts(small_tokenizer):
    truncating = Tokenizer.from_str(small_tokenizer.to_str())
    truncating.enable_truncation(2)
    assert len(Vocabulary(make_card(truncating)).encode("One two three four", True, 100)) == 4


@seeded
@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=8),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_the_first_stop_to_end_wins_however_the_text_is_cut(pieces, stops):
    text = "".join(pieces)
    expected = (text, None)
    for end in range(len(text), 0, -1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            longest = max(ending, key=len)
            expected = (text[: end - len(longest)], longest)
    scanner, shown, found = MarkerScanner(stops), "", None
    for piece in pieces:
        free, found, _ = scanner.feed(piece)
        shown += free
        if found:
            break
    assert (shown + scanner.flush(), found) == expected


TRICKY_TEMPLATE = """{{ bos_token }}
{% set seen = namespace(n=0) %}
{% for m in messages %}
    {% if m.role == 'system' %}{% continue %}{% endif %}
    {% set seen.n = seen.n + 1 %}
    {% generation %}[{{ seen.n }}] {{ m.content | trim }}{% endgeneration %}</turn>
{% endfor %}
{% if tools is not none %}{{ tools | tojson }} {{ tools | tojson(indent=2) }}{% endif %}
{{ strftime_now('%Y') | length }}{{ flavour }}{% if add_generation_prompt %}>{% endif %}
"""


@pytest.mark.parametrize("continue_final", [False, True])
@pytest.mark.parametrize("tools", [None, [{"z": "<é&>", "a": 1}]])
def test_templates_render_as_in_transformers(tools, continue_final):
    from transformers.utils.chat_template_utils import render_jinja_template

    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": " {{ 1 }} <b> "}]
    variables = {"tools": tools, "flavour": "!", "add_generation_prompt": not continue_final}
    card = make_card(None, chat_templates={"default": TRICKY_TEMPLATE}, special_tokens={"bos_token": "<s>"})
    (expected,), _ = render_jinja_template(
        [messages],
        chat_template=TRICKY_TEMPLATE,
        continue_final_message=continue_final,
        bos_token="<s>",
        **variables,
    )
    assert ChatTemplates(card).render(messages, variables, continue_final) == expected


def test_a_template_may_change_lists_but_never_the_requests():
    template = (
        "{% set queue = namespace(roles=[]) %}"
        "{% for m in messages %}{% set _ = queue.roles.append(m.role) %}{% endfor %}"
        "{{ queue.roles.pop(0) }} {{ messages.pop().role }} {{ tools[0].tags.pop() }}"
        "{% set _ = dict.clear(messages[0]) %}"
    )
    templates = ChatTemplates(make_card(None, chat_templates={"default": template}))
    messages, variables = [{"role": "user"}, {"role": "tool"}], {"tools": [{"tags": ["a", "b"]}]}
    assert [templates.render(messages, variables, False) for _ in range(2)] == ["user tool b"] * 2


@pytest.mark.parametrize(
    ("template", "says"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ [].append.__self__.__class__.mro() }}", "unsafe"),
        ("{{ {}.update(a=1) }}", "unsafe"),
        ("{% for %}", "does not compile"),
    ],
)
def test_a_failing_template_is_a_400(template, says):
    with pytest.raises(Refused, match=says) as refused:
        ChatTemplates(make_card(None, chat_templates={"default": template})).render([], {}, False)
    assert refused.value.status == 400
