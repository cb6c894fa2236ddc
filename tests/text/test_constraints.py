"""JSON that fits its schema, and the calls of tools."""

import gc
import json
import weakref

import jsonschema
import numpy as np
import pytest

import hybrid as hy
from hybrid.text.generation.constraints import Constraint, json_grammar
from hybrid.text.generation.tool_choice import call_grammar
from hybrid.text.tokens.tools import PHI, ToolCall, format_of
from tests.text.vocabularies import byte_pairs, llama_models, made, sentence_pieces

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 4},
        "días": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1, "maxItems": 3},
        "a b": {"enum": ["<|im_end|></s>", None]},
    },
    "required": ["city", "días", "a b"],
    "additionalProperties": False,
    "$defs": {"day": {"type": "integer", "minimum": -3, "maximum": 40}},
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}, {"name": "now"}]
HERMES = format_of('tools <tool_call> \\"arguments\\": ')
LLAMA = format_of('tools <|start_header_id|> "parameters": ')
MISTRAL, NEWER_MISTRAL = format_of("tools [TOOL_CALLS]"), format_of("tools [TOOL_CALLS][ARGS]")


def drawn(tokenizer, grammar, seed):
    """The ids from a model of noise, with more logits than there are tokens, that would rather stop."""
    vocabulary, generator, ids = len(tokenizer) + 5, np.random.default_rng(seed), []
    constraint = Constraint(tokenizer, grammar, vocabulary, tokenizer.stop_ids)
    for _ in range(500):
        logits = generator.random(vocabulary, np.float32)
        logits[list(tokenizer.stop_ids)] = 2
        constraint.apply(logits)
        constraint.accept(id := int(logits.argmax()))
        if id in tokenizer.stop_ids:
            return ids
        ids.append(id)
    pytest.fail("the text does not end")


@pytest.mark.parametrize("metadata", [byte_pairs(), sentence_pieces()])
def test_any_logits_give_json_that_fits(metadata):
    tokenizer = made(metadata)
    texts = {tokenizer.decode(drawn(tokenizer, json_grammar(SCHEMA), seed)) for seed in range(10)}
    assert len(texts) == 10
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_white_space_is_bounded():
    tokenizer = made(byte_pairs())
    constraint = Constraint(tokenizer, json_grammar({"type": "object"}), len(tokenizer), tokenizer.stop_ids)

    def allowed():
        constraint.apply(logits := np.zeros(len(tokenizer), np.float32))
        return bytes(np.flatnonzero(logits[:256] == 0).tolist())

    assert allowed() == b"{"
    for byte in b'{"a": ':
        constraint.accept(byte)
    assert allowed() == b'"-0123456789[fnt{'


def test_a_number_ends_after_20_digits_and_a_string_does_not():
    tokenizer = made(byte_pairs())

    def takes_a_digit(text):
        constraint = Constraint(tokenizer, json_grammar({}), len(tokenizer), tokenizer.stop_ids)
        for byte in text:
            constraint.accept(byte)
        constraint.apply(logits := np.zeros(len(tokenizer), np.float32))
        return logits[ord("0")] == 0

    starts = b"[", b"[1", b"[0.1", b'["1', b'["\\"1', b'["\\\\",1'
    assert [takes_a_digit(start + b"1" * 19) for start in starts] == [True, False, False, True, True, False]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "thing"}, "Invalid type: thing"),
        ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "#/missing"}, "does not exist"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"const": float("nan")}, "not a JSON object"),
        ({"description": "a" * 2**20}, "limit"),
        (json.loads('{"items":' * 300 + "{}" + "}" * 300), "recursion limit"),
    ],
)
def test_a_bad_schema_is_refused(schema, message):
    with pytest.raises(hy.ArgumentError, match=message):
        json_grammar(schema)


def test_a_tokenizers_table_does_not_keep_it_alive():
    reference = weakref.ref(tokenizer := made(byte_pairs()))
    drawn(tokenizer, json_grammar({"type": "null"}), 0)
    del tokenizer
    gc.collect()
    assert reference() is None


def read(form, text):
    """The content and the calls, which must not depend on how the text is cut."""
    results = []
    for pieces in ([text], text):
        reader = form.reader(TOOLS)
        shown = "".join(map(reader.push, pieces))
        rest, calls = reader.finish()
        results.append((shown + rest, calls))
    assert results[0] == results[1]
    return results[0]


WEATHER, NOW = ToolCall("weather", '{"city": "</tool_call>é"}'), ToolCall("now", "{}")
BODY = '{"name": "weather", "arguments": {"city": "</tool_call>é"}}'


@pytest.mark.parametrize(
    ("form", "text", "content"),
    [
        (HERMES, f'a < b\n<tool_call>\n{BODY}\n</tool_call>\n<tool_call>{{"name": "now"}}', "a < b"),
        (LLAMA, f' {BODY.replace("arguments", "parameters")}; {{"name": "now", "parameters": "{{}}"}}', ""),
        (MISTRAL, f'So[TOOL_CALLS] [{BODY}, {{"name": "now", "arguments": {{}}, "id": "a"}}]', "So"),
        (PHI, f'So<|tool_call|>[{BODY}, {{"name": "now"}}]<|/tool_call|>', "So"),
        (NEWER_MISTRAL, f"[TOOL_CALLS]weather[CALL_ID]a1[ARGS]{WEATHER.arguments}[TOOL_CALLS]now[ARGS]{{}}", ""),
    ],
)
def test_calls_are_taken_out_of_the_content(form, text, content):
    assert read(form, text) == (content, [WEATHER, NOW])


def test_calls_in_xml_get_their_types_from_the_schema():
    parameters = "<parameter=city>\n12\n</parameter>\n<parameter=días>\n[1]\n</parameter>"
    text = f"<tool_call>\n<function=weather>\n{parameters}\n</function>\n</tool_call>"
    assert read(HERMES, text) == ("", [ToolCall("weather", '{"city": "12", "días": [1]}')])


@pytest.mark.parametrize("form", [HERMES, LLAMA, MISTRAL])
@pytest.mark.parametrize("body", [BODY[:-3], '{"name": "other"}', '{"name": "now", "arguments": {"a": NaN}}', "<tool "])
def test_what_is_no_whole_call_of_a_known_tool_stays_text(form, body):
    assert read(form, form.opening + body) == (form.opening + body, [])


@pytest.mark.parametrize("form", [HERMES, LLAMA, MISTRAL])
def test_plain_text_is_not_held_back(form):
    assert form.reader(TOOLS).push("It is {9}") == "It is {9}"


@pytest.mark.parametrize("form", [HERMES, LLAMA, MISTRAL, NEWER_MISTRAL, PHI])
def test_a_forced_call_reads_back_and_fits(form):
    tokenizer, names = made(byte_pairs()), set()
    for seed in range(8):
        ids = drawn(tokenizer, call_grammar(form, TOOLS), seed)
        content, [call] = read(form, tokenizer.decode(ids))
        jsonschema.validate(json.loads(call.arguments), SCHEMA if call.name == "weather" else {"const": {}})
        assert content == ""
        assert not form.opening or ids[:1] == tokenizer.encode(form.opening)
        names.add(call.name)
    assert names == {"weather", "now"}


@pytest.mark.parametrize("tools", [[], [{}], [{"name": 'a"'}], [{"name": "a"}] * 2, [{"name": "a", "parameters": 1}]])
def test_bad_tools_are_refused(tools):
    with pytest.raises(hy.ArgumentError, match="tools: "):
        HERMES.reader(tools)


@pytest.mark.slow
def test_the_formats_of_published_templates():
    expected = {
        "Qwen-Qwen3-0.6B": HERMES,
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": HERMES,
        "meta-llama-Llama-3.2-3B-Instruct": LLAMA,
        "mistralai-Mistral-Nemo-Instruct-2407": MISTRAL,
        "unsloth-mistral-Devstral-Small-2507": NEWER_MISTRAL,
        "microsoft-Phi-3.5-mini-instruct": None,
    }
    folder = llama_models() / "templates"
    assert {name: format_of((folder / f"{name}.jinja").read_text("utf-8")) for name in expected} == expected
