"""A character-level transformer that learns a text and writes more of it.

    python examples/char_transformer.py [TEXT_FILE]

Without a file it reads Python's language reference, which comes with Python.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

from rich.progress import track

import hybrid as hy
from hybrid import nn
from hybrid.nn import functional as F

CONTEXT, WIDTH, BATCH, STEPS = 64, 96, 16, 1200

prose = " ".join(word for word in " ".join(topics.values()).split() if word.strip("=-*+|"))  # without rules and tables
text = Path(sys.argv[1]).read_text("utf-8") if len(sys.argv) > 1 else prose
alphabet = sorted(set(text))
codes = {letter: code for code, letter in enumerate(alphabet)}
data = hy.tensor([codes[letter] for letter in text])
training, held_out = data[: len(data) * 9 // 10], data[len(data) * 9 // 10 :]


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.letter, self.position = nn.Embedding(len(alphabet), WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 3, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(alphabet)))
        for table in (self.letter, self.position):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, letters):
        x = self.letter(letters) + self.position(hy.arange(letters.shape[1]))
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.head(x)


def loss_on(source, count):
    """The loss on `count` random passages."""
    passages = source[hy.randint(len(source) - CONTEXT, (count, 1)) + hy.arange(CONTEXT + 1)]
    return F.cross_entropy(model(passages[:, :-1]).flatten(0, 1), passages[:, 1:].flatten())


hy.manual_seed(0)
model = Writer()
optimizer = hy.optim.AdamW(model.parameters(), lr=5e-3)
schedule = hy.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 50, 1 - step / STEPS))


@hy.jit
def step():
    optimizer.zero_grad()
    loss_on(training, BATCH).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


for _ in track(range(STEPS), "training"):
    step()
    schedule.step()

with hy.no_grad():
    loss = loss_on(held_out, 200).item()
frequencies = hy.zeros(len(alphabet)).scatter_add(0, data, hy.ones(len(data))) / len(data)
baseline = -(frequencies * frequencies.log()).sum().item()
print(f"held-out loss: {loss:.2f} nats for each character, against {baseline:.2f} from letter frequencies alone")

written = training[None, :8]
program = hy.compile(model, written, dynamic=[{1: "length"}])
for _ in range(300):
    chances = (program(written[:, -CONTEXT:])[:, -1] / 0.6).softmax(-1)
    written = hy.cat([written, hy.multinomial(chances, 1)], 1)
print("".join(alphabet[code] for code in written[0].tolist()))
assert loss < 0.7 * baseline
