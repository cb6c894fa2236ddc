"""A model without weights. Its logits follow from all that its cache holds, so any slip with a cache shows."""

import json
import threading

import numpy as np
import tokenizers

import hybrid as hy
from hybrid.text.runner import MAX_STEP_TOKENS

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END, VOCABULARY, POSITION_BYTES = 2, 259, 1000
TEMPLATE = """\
{%- if tools %}<|im_start|>system
{{ tools | tojson }} Call one as <tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{{ opening }}{% endif %}"""


def byte_tokenizer(folder, template=TEMPLATE):
    """Each byte is a token."""
    alphabet = SPECIAL + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: id for id, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": SPECIAL[END], "chat_template": template}))
    return hy.text.load_tokenizer(folder)


def logits_after(ids):
    """It never ends by itself."""
    logits = 2 * np.random.default_rng(abs(hash(tuple(ids)))).standard_normal(VOCABULARY, np.float32)
    logits[: len(SPECIAL)] = -30
    return logits


def greedy(ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(logits_after(ids).argmax()))
    return ids[-count:]


class ListCache:
    def __init__(self, runner, ids=(), is_long=False):
        self.runner, self.ids, self.is_long = runner, list(ids), is_long
        runner.caches.append(self)

    length = property(lambda self: len(self.ids))

    def truncate(self, length):
        with self.runner:
            del self.ids[length:]

    def fork(self, length):
        with self.runner:
            return ListCache(self.runner, self.ids[:length], self.is_long)


class ScriptedRunner:
    position_bytes = POSITION_BYTES

    def __init__(self):
        self.caches, self.steps, self.busy = [], [], threading.Lock()
        self.logits_after, self.after_step = logits_after, lambda feeds: None

    def __enter__(self):
        assert self.busy.acquire(blocking=False), "two use the runner at once"

    def __exit__(self, *_):
        self.busy.release()

    @property
    def held(self):
        return sum(cache.length for cache in self.caches)

    @property
    def computed(self):
        return sum(map(sum, self.steps))

    def new_cache(self):
        return ListCache(self)

    def step(self, feeds):
        with self:
            self.steps.append([len(feed.ids) for feed in feeds])
            assert min(self.steps[-1]) > 0 and sum(self.steps[-1]) <= MAX_STEP_TOKENS
            rows = []
            for cache, ids, count in feeds:
                cache.ids += ids
                rows += [self.logits_after(cache.ids[: cache.length - back]) for back in reversed(range(count))]
            self.after_step(feeds)
            return np.array(rows, np.float32).reshape(-1, VOCABULARY)


def scripted_model(tokenizer, context=2000):
    sizes = {"width": 1, "heads": 1, "key_heads": 1, "head_size": 1, "layers": (), "attention_scale": 1, "eps": 1}
    config, runner = hy.text.Config(family="llama", vocabulary=VOCABULARY, context=context, **sizes), ScriptedRunner()
    return hy.text.Model(config, runner, tokenizer), runner


def say(runner, tokenizer, text):
    """From now on the model favours this text, and then the end, after a prompt that ends in a colon or a turn."""
    answer = [*tokenizer.encode(text), END]
    openings = ["".join(map(chr, tokenizer.encode(each))) for each in ("?:", "assistant\n")]

    def scripted(ids):
        logits = logits_after(ids)
        spelled = "".join(map(chr, ids))
        if said := [len(spelled.rpartition(each)[2]) for each in openings if each in spelled]:
            logits[answer[min(*said, len(answer) - 1)]] = 40
        return logits

    runner.logits_after = scripted
    for cache in runner.caches:  # of what is now another model
        cache.truncate(0)
