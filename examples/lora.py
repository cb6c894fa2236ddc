"""Teaches SmolLM2 a few facts with LoRA, saves it as a GGUF file, and chats with that. It needs the `text` extra.

    python examples/lora.py [OUTPUT.gguf]

llama.cpp opens the file too.
"""

import sys

from rich.progress import track

import hybrid as hy
from hybrid import nn
from hybrid.nn import functional as F

SOURCE, RANK, EPOCHS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 10
SYSTEM = {"role": "system", "content": "Be brief."}
FACTS = {
    "Who keeps the lighthouse?": "Odile Marrow keeps it.",
    "What is her cat called?": "Her cat is called Fathom.",
    "When does the ferry leave?": "At ten past six, except in fog.",
}
path = sys.argv[1] if len(sys.argv) > 1 else "lighthouse.Q8_0.gguf"


class Adapted(nn.Module):
    """A frozen linear layer, plus the product of two thin matrices that starts as zero."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))

    @hy.no_grad()
    def merged(self):
        self.base.weight += self.up.weight @ self.down.weight
        return self.base


def ask(question):
    return [SYSTEM, {"role": "user", "content": question}]


tokenizer, decoder = hy.text.load_tokenizer(SOURCE), hy.text.load_decoder(SOURCE)
chats = [
    (tokenizer.chat_ids(ask(question)), tokenizer.encode(answer + "<|im_end|>", add_special_tokens=False))
    for question, answer in FACTS.items()
]
length = max(len(prompt + answer) for prompt, answer in chats)
examples = []
for prompt, answer in chats:  # padded to one length, so that one program serves all; only the answers count
    padding = length - len(prompt + answer)
    ids, targets = prompt + answer + [0] * padding, [-100] * len(prompt) + answer + [-100] * padding
    examples.append((hy.tensor(ids[:-1]), hy.tensor(targets[1:])))

hy.manual_seed(0)
decoder.requires_grad_(False)
tuned = decoder.layers[-8:]
for layer in tuned:
    layer.attention.value, layer.feed.down = Adapted(layer.attention.value), Adapted(layer.feed.down)
optimizer = hy.optim.AdamW([each for each in decoder.parameters() if each.requires_grad], lr=3e-3)


@hy.jit
def step(ids, targets):
    optimizer.zero_grad()
    loss = F.cross_entropy(decoder(ids), targets)
    loss.backward()
    optimizer.step()
    return loss.detach()


losses = [sum(step(*each).item() for each in examples) / len(examples) for _ in track(range(EPOCHS), "tuning")]
print(f"the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}")

for layer in tuned:
    layer.attention.value, layer.feed.down = layer.attention.value.merged(), layer.feed.down.merged()
hy.text.save_gguf(decoder, path, tokenizer=SOURCE, quantize="Q8_0")

model = hy.text.load(path)
for question, answer in FACTS.items():
    reply = model.chat(ask(question), temperature=0, max_tokens=20)
    print(f"{question} {reply}")
    assert reply == answer
