"""`hybrid generate`, `hybrid chat`, and `hybrid inspect` of a GGUF file."""

import io
import json
import subprocess
import sys

import pytest

import hybrid as hy
from hybrid.cli import main
from hybrid.text.files.gguf_file import GgufFile
from hybrid.text.files.gguf_writer import write_gguf
from tests.text.scripted import byte_tokenizer, say, scripted_model
from tests.text.tiny_models import TEMPLATE, write_folder
from tests.text.vocabularies import byte_pairs


@pytest.fixture
def hybrid(capsys, monkeypatch):
    """Gives the exit code, and the standard output and error."""

    def run(*arguments, piped=b"", typed=None):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped if typed is None else typed)))
        sys.stdin.isatty = lambda: typed is not None
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.fixture
def runner(tmp_path, monkeypatch):
    """Any name loads a model that answers "é!", with a context of 120."""
    model, runner = scripted_model(tokenizer := byte_tokenizer(tmp_path), context=120)
    say(runner, tokenizer, "é!")
    monkeypatch.setattr(hy.text, "load", lambda *_, **__: model)
    runner.tokenizer, runner.model = tokenizer, model
    return runner


def test_generate_prints_the_text_and_then_its_speed(hybrid, runner):
    code, output, errors = hybrid("generate", "m", "why?:")
    assert (code, output) == (0, "é!\n")
    assert errors.startswith("prompt: 5 tokens, ") and "answer: 4 tokens, " in errors and errors.endswith("tokens/s\n")


def test_sampling_options_reach_the_model_and_a_saved_prompt_is_read_as_a_clean_one(hybrid, runner):
    expected = runner.model.generate("a\nb", max_tokens=9, temperature=0.7, top_k=50, seed=3)
    options = "--max-tokens", 9, "--temperature", 0.7, "--top-k", 50, "--seed", 3, "--json"
    result = json.loads(hybrid("generate", "m", *options, piped=b"\xef\xbb\xbfa\r\nb\r\n")[1])
    assert (result["text"], result["ids"], result["finish_reason"]) == (expected, expected.ids, "length")


def test_a_schema_comes_from_a_file(hybrid, runner, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": [1]}', "utf-8-sig")
    assert hybrid("generate", "m", "a", "--schema", tmp_path / "schema.json")[1] == "[1]\n"


def test_control_characters_reach_a_pipe_but_no_terminal(hybrid, runner, monkeypatch):
    say(runner, runner.tokenizer, "\x1b[2J\x9b\r\n\t.")
    assert hybrid("generate", "m", "?:")[1] == "\x1b[2J\x9b\r\n\t.\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert hybrid("generate", "m", "?:")[1] == "\\x1b[2J\\x9b\\r\n\t.\n"


def test_a_full_context_is_reported(hybrid, runner):
    code, _, errors = hybrid("generate", "m", "a" * 118)
    assert code == 0 and "the context of 120 tokens is full" in errors
    code, output, errors = hybrid("chat", "m", piped=b"a" * 200)
    assert (code, output) == (1, "") and "past the context of 120" in errors


@pytest.mark.parametrize(
    ("arguments", "given", "message"),
    [
        (["a", "--top-p", "2"], {}, "top_p: expected a number from 0 to 1"),
        (["a", "--schema", __file__], {}, "is not JSON"),
        ([], {"typed": b""}, "expected a prompt"),
        ([], {"piped": b"\xff"}, "not UTF-8"),
        (["a"], {}, "No such file"),
    ],
)
def test_bad_input_is_refused_before_loading(hybrid, arguments, given, message):
    code, output, errors = hybrid("generate", "missing.gguf", *arguments, **given)
    assert (code, output) == (1, "") and message in errors


def test_a_piped_chat_keeps_its_turns_and_has_no_commands(hybrid, runner):
    code, output, errors = hybrid("chat", "m", "--system", "s", "--json", piped=b"hi\r\n\r\n/clear")
    result = json.loads(output)
    assert [message["content"] for message in result["messages"]] == ["s", "hi", "é!", "/clear", "é!"]
    assert (code, len(result["answers"]), errors.count("cached")) == (0, 2, 1)


def test_variables_reach_the_template(hybrid, runner):
    assert hybrid("chat", "m", "--variable", "opening=é", piped=b"hi")[1] == "!\n"
    for name in ("messages", "self"):
        code, _, errors = hybrid("chat", "m", "--variable", f"{name}=1")
        assert code == 1 and "without self, messages and tools" in errors


def test_a_typed_chat_goes_on_after_ctrl_c_and_after_a_full_context(hybrid, runner):
    def interrupt_once(feeds):
        if len(runner.steps) == 2:
            raise KeyboardInterrupt

    runner.after_step = interrupt_once
    code, output, errors = hybrid("chat", "m", "--json", typed=b"a\nb\n" + b"c" * 200 + b"\n/clear\nd\n")
    result = json.loads(output)
    assert ([message["content"] for message in result["messages"]], len(result["answers"])) == (["d", "é!"], 2)
    assert code == 0 and "stopped; the message is left out" in errors and "left out; /clear starts" in errors


def test_inspect_takes_a_file_that_cannot_be_run(hybrid, tmp_path):
    metadata = byte_pairs("a\n\x1b") | {"general.architecture": "new", "odd": float("nan")}
    with (path := tmp_path / "vocabulary.gguf").open("wb") as stream:
        write_gguf(stream, GgufFile(metadata, {}))
    result = json.loads(hybrid("inspect", path, "--json")[1], parse_constant=pytest.fail)
    assert result["model"] == {"family": "new", "weights": 0, "bytes": 0, "unsupported": "the file holds no tensors"}
    assert (result["tokenizer"]["ends"], result["metadata"]["tokenizer.ggml.tokens"]) == (["<|im_end|>"], "(274 items)")
    assert hybrid("inspect", path)[1].endswith("chat template (default)\na\n\\x1b\n")
    assert "takes only --show tensors" in hybrid("inspect", path, "--kernel", 0)[2]


def in_a_process(code, *arguments):
    script = f"import sys; from hybrid.cli import main; {code}"
    return subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, encoding="utf-8")


@pytest.mark.slow
def test_a_missing_extra_is_named():
    commands = [["generate", "m", "a"], ["chat", "m"], ["inspect", "m.gguf"]]
    done = in_a_process(f"sys.modules['tokenizers'] = None; print([main(each) for each in {commands}])")
    assert done.stdout == "[1, 1, 1]\n"
    assert done.stderr.count('tokenizers is missing; pip install ".[text]"') == 3


@pytest.mark.slow
def test_a_real_file_is_inspected_and_generates_with_few_imports(hybrid, tmp_path):
    folder, path = write_folder("qwen2", tmp_path / "folder"), tmp_path / "model.gguf"
    with pytest.warns(UserWarning, match="llama.cpp"):
        hy.text.save_gguf(hy.text.load_decoder(folder), path, tokenizer=folder, quantize="Q8_0")
    result = json.loads(hybrid("inspect", path, "--json")[1])
    assert (result["model"]["window"], result["templates"]) == ([None, 9], {"default": TEMPLATE})
    assert sum(each["bytes"] for each in result["types"].values()) == result["model"]["bytes"] < path.stat().st_size
    assert "token_embd.weight" in hybrid("inspect", path, "--show", "tensors")[1]

    done = in_a_process("main(); print(*sys.modules)", "generate", path, "a b", "--max-tokens", 5, "--json")
    answer, modules = done.stdout.splitlines()
    assert json.loads(answer)["ids"] == hy.text.load(path).generate("a b", max_tokens=5).ids
    assert {"gguf", "huggingface_hub", "jinja2", "llguidance", "rich", "hybrid.cli.serve"}.isdisjoint(modules.split())
