"""Tokenizers from GGUF files and folders, beside llama.cpp's test files and transformers."""

import json
import random
from pathlib import Path

import pytest

import hybrid as hy
from hybrid.text.files.gguf_file import read_gguf
from hybrid.text.tokens.gguf_metadata import gguf_metadata
from hybrid.text.tokens.tokenizer import MAX_TEXT, load_tokenizer
from tests.text.tiny_models import TEMPLATE, edit_json, write_tokenizer
from tests.text.vocabularies import AWKWARD_TEXTS, byte_pairs, llama_models, made, sentence_pieces


def spelled(metadata, text):
    return [metadata["tokenizer.ggml.tokens"][id] for id in made(metadata).encode(text)]


def test_byte_pairs_merge_in_their_order_and_llama_3_takes_whole_words():
    assert spelled(byte_pairs(), "hello he<|im_end|>") == ["hell", "o", "Ġ", "he", "<|im_end|>"]
    assert spelled(byte_pairs(pre="llama-bpe"), "hello") == ["<|im_start|>", "hello"]
    assert spelled(byte_pairs(pre="llama-bpe", add_bos_token=False), "hello") == ["hello"]


@pytest.mark.parametrize(
    ("text", "pieces"),
    [("aaa", "▁ aa a"), ("aab", "▁a ab"), ("ab a", "▁a b▁ a"), ("é", "▁ <0xC3> <0xA9>"), ("a</s>a", "▁a </s> ▁a")],
)
def test_sentence_pieces_merge_by_score_and_then_from_the_left(text, pieces):
    assert spelled(sentence_pieces(), text) == ["<s>", *pieces.split()]


def test_the_space_prefix_is_a_setting_and_phi_3_strips_after_its_tokens():
    assert spelled(sentence_pieces(add_space_prefix=False, add_eos_token=True), "a") == ["<s>", "a", "</s>"]
    assert spelled(sentence_pieces() | {"general.name": "Phi3"}, "</s> \n a") == ["<s>", "</s>", "▁a"]


@pytest.mark.parametrize("metadata", [byte_pairs(), sentence_pieces()])
def test_decoding_undoes_encoding(metadata):
    tokenizer = made(metadata)
    assert [tokenizer.decode(tokenizer.encode(text)) for text in AWKWARD_TEXTS[:-1]] == AWKWARD_TEXTS[:-1]


def test_control_tokens_have_no_text_but_for_the_marks_of_an_answer():
    tokenizer = made(byte_pairs())
    ids = tokenizer.encode(text := "<|im_start|>[TOOL_CALLS]<think>a")
    assert (tokenizer.decode([*ids, 10**6]), tokenizer.decode(ids, False)) == ("[TOOL_CALLS]<think>a", text)
    with pytest.raises(hy.ArgumentError, match="from 0 up"):
        tokenizer.decode([-1])


@pytest.mark.parametrize("metadata", [byte_pairs(), sentence_pieces()])
def test_streamed_pieces_join_to_the_decoded_text(metadata):
    tokenizer, generator = made(metadata), random.Random(0)
    for ids in (tokenizer.encode(" é🦙 a你"), *(generator.choices(range(len(tokenizer)), k=9) for _ in range(200))):
        stream = tokenizer.stream()
        assert "".join(map(stream.push, ids)) + stream.finish() == tokenizer.decode(ids)
    ids = tokenizer.encode("a a🦙")
    stream = tokenizer.stream(ids[:-3])
    assert [*map(stream.push, ids[-3:]), stream.finish()] == ["", "", "🦙", ""]


def test_a_continuation_keeps_its_leading_space():
    tokenizer = made(sentence_pieces())
    start, word = tokenizer.encode("a")
    assert [tokenizer.stream(prompt).push(word) for prompt in ([start], [start, word])] == ["a", " a"]


def test_end_tokens_are_found_by_key_and_by_name():
    assert made(byte_pairs(eos_token_id=7, eot_token_id=8, token_type=[1] * 274)).stop_ids == {7, 8, 261}
    assert made(sentence_pieces()).stop_ids == {2}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "new"}, "unknown pre-tokenizer 'new'"),
        ({"model": "bert"}, "'bert' is not supported"),
        ({"model": "no_vocab"}, "has no tokenizer"),
        ({"tokens": [1]}, "tokens must hold str"),
        ({"merges": None}, "lacks tokenizer.ggml.merges"),
        ({"token_type": [1]}, "token_type has 1 items"),
        ({"eos_token_id": 999}, "eos_token_id is 999"),
        ({"add_bos_token": "yes"}, "must be of type bool"),
        ({"add_eos_token": True}, "lacks tokenizer.ggml.eos_token_id"),
    ],
)
def test_bad_metadata_is_refused(changes, message):
    with pytest.raises(hy.Error, match=message):
        made(byte_pairs(**changes))


def test_a_missing_pre_tokenizer_warns():
    with pytest.warns(UserWarning, match="no pre-tokenizer"):
        made(byte_pairs(pre=None))


def test_bad_text_is_refused():
    cases = {"a\ud800": "lone surrogate", b"a": "got bytes", "a" * (MAX_TEXT + 1): "limit", "a" * (1 << 21): "a word"}
    for text, message in cases.items():
        with pytest.raises(hy.ArgumentError, match=message):
            made(sentence_pieces()).encode(text)


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


def test_a_folder_encodes_as_the_library_does_but_never_truncates(folder):
    import tokenizers

    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    flags = {"<l>": "lstrip", "<r>": "rstrip", "cat": "single_word"}
    library.add_tokens([tokenizers.AddedToken(text, **{flag: True}) for text, flag in flags.items()])
    library.post_processor = tokenizers.processors.TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 1)])
    texts = [*AWKWARD_TEXTS, "a \n<l> <r>\u3000 b cat cats bobcat"]
    expected = [library.encode(text).ids for text in texts]
    library.enable_truncation(4)
    (folder / "tokenizer.json").write_text(library.to_str(), "utf-8-sig")
    assert list(map(load_tokenizer(folder).encode, texts)) == expected


def test_a_tokenizer_of_words_decodes_with_spaces_and_another_decoder_is_refused(tmp_path):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    library = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    library.pre_tokenizer = pre_tokenizers.Whitespace()
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.encode("a  b c"), tokenizer.decode([1, 2, 0])) == ([1, 2, 0], library.decode([1, 2, 0]))
    library.decoder = decoders.WordPiece()
    library.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(hy.UnsupportedError, match="WordPiece"):
        load_tokenizer(tmp_path)


def test_a_folder_becomes_gguf_metadata(folder):
    metadata, tokenizer = gguf_metadata(folder), load_tokenizer(folder)
    assert (metadata["tokenizer.ggml.pre"], metadata["tokenizer.chat_template"]) == ("gpt-2", TEMPLATE)
    assert list(map(made(metadata).encode, AWKWARD_TEXTS)) == list(map(tokenizer.encode, AWKWARD_TEXTS))
    edit_json(folder / "tokenizer.json", lambda value: value["pre_tokenizer"].update(use_regex=False))
    with pytest.raises(hy.UnsupportedError, match="splits words unlike"):
        gguf_metadata(folder)


def test_template_files_go_before_the_configuration(folder):
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\n{{ eos_token }}\r\n")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools | length }}")
    for tokenizer in (load_tokenizer(folder), made(gguf_metadata(folder))):
        texts = [tokenizer.chat_text([{"role": "user", "content": ""}], tools) for tools in (None, [{}])]
        assert texts == ["a\n<|im_end|>", "1"]


def test_a_folder_with_only_a_sentencepiece_model(tmp_path):
    import sentencepiece

    def trained(**options):
        settings = {"vocab_size": 400, "byte_fallback": True, "remove_extra_whitespaces": False, "minloglevel": 2}
        with (path := tmp_path / "tokenizer.model").open("wb") as file:
            lines = iter(Path(__file__).read_text("utf-8").splitlines())
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **settings, **options)
        return path

    path = trained(model_type="bpe", normalization_rule_name="identity", num_threads=1)
    (tmp_path / "added_tokens.json").write_text('{"<|b|>": 401, "<|a|>": 400}')
    peer, texts = sentencepiece.SentencePieceProcessor(str(path)), AWKWARD_TEXTS[:-1]
    for tokenizer in (load_tokenizer(tmp_path), made(gguf_metadata(tmp_path))):
        assert list(map(tokenizer.encode, texts)) == peer.encode(texts, add_bos=True)
        assert list(map(tokenizer.decode, peer.encode(texts))) == texts
        assert (tokenizer.encode("<|b|></s>"), tokenizer.stop_ids) == ([1, 401, 2], {2})
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(hy.FormatError, match="no SentencePiece model"):
        load_tokenizer(tmp_path)
    trained(model_type="bpe", num_threads=1)
    with pytest.raises(hy.UnsupportedError, match="normalises"):
        load_tokenizer(tmp_path)


def test_a_long_text_gives_the_ids_of_its_parts(folder):
    for tokenizer in (load_tokenizer(folder), made(gguf_metadata(folder))):
        assert tokenizer.encode(" naïve 🦙 hen" * 999) == tokenizer.encode(" naïve 🦙 hen") * 999


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("content", [b"", b"[]", b"\xff", b'{"added_tokens_decoder": 1}', b"[" * 10**5], ids=len)
def test_a_damaged_folder_is_refused(folder, name, content):
    (folder / name).write_bytes(content)
    with pytest.raises(hy.FormatError, match=folder.name):
        load_tokenizer(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("gpt-2", "llama-bpe", "llama-spm", "qwen2", "phi-3", "qwen35", "command-r"),
        *("deepseek-coder", "deepseek-llm", "falcon", "mpt", "refact", "starcoder"),
    ],
)
def test_the_ids_in_llama_cpps_test_files(name):
    path = llama_models() / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    tokenizer = load_tokenizer(path)
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
    assert list(map(tokenizer.decode, expected)) == texts


def assert_as_in_transformers(folder, *tokenizers):
    import transformers

    peer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = [peer.encode(text) for text in AWKWARD_TEXTS]
    for tokenizer in tokenizers:
        assert list(map(tokenizer.encode, AWKWARD_TEXTS)) == expected
        assert list(map(tokenizer.decode, expected)) == [peer.decode(ids, skip_special_tokens=True) for ids in expected]


@pytest.mark.slow
@pytest.mark.parametrize("repository", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_published_tokenizers_agree_with_transformers(repository, tmp_path):
    from hybrid.text.files.sources import locate

    folder = locate(repository, weights=False)
    assert_as_in_transformers(folder, load_tokenizer(repository), made(gguf_metadata(folder)))
    if "gpt2" in repository:
        for name in ("vocab.json", "merges.txt", "config.json"):
            (tmp_path / name).write_bytes((folder / name).read_bytes().replace(b"\n", b"\r\n"))
        assert_as_in_transformers(folder, load_tokenizer(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "legacy"), [("llama", False), ("llama", True), ("mistral", False), ("phi3", False)])
def test_a_sentencepiece_folder_agrees_with_transformers(family, legacy, tmp_path):
    """Its tokenizer.json is laid out as Llama 2's."""
    from tokenizers import Tokenizer, decoders, models, normalizers, processors

    original = read_gguf(llama_models() / "ggml-vocab-llama-spm.gguf").metadata
    ids = {token: id for id, token in enumerate(original["tokenizer.ggml.tokens"])}
    by_score = sorted(list(ids)[259:], key=lambda token: -original["tokenizer.ggml.scores"][ids[token]])
    merges = [(x[:n], x[n:]) for x in by_score for n in range(1, len(x)) if x[:n] in ids and x[n:] in ids]
    library = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    library.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    library.decoder = decoders.Sequence(steps)
    library.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    library.add_special_tokens(["<unk>", "<s>", "</s>"])
    library.save(str(tmp_path / "tokenizer.json"))
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
    config = named | {"tokenizer_class": "LlamaTokenizer", "legacy": legacy}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    assert_as_in_transformers(tmp_path, load_tokenizer(tmp_path))
    converted = made(gguf_metadata(tmp_path))
    assert list(map(converted.encode, AWKWARD_TEXTS)) == list(map(made(original).encode, AWKWARD_TEXTS))
