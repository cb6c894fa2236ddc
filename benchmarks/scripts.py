"""Runs public training scripts with only their imports changed, on small made-up data, and prints a table.

    python -m benchmarks.scripts --examples pytorch/examples --nanoGPT karpathy/nanoGPT [--compare] [NAME ...]

Each option is the folder of a clone, which is copied and left as it is. The scripts need their own packages, such as
torchvision and gymnasium. With --compare each also runs on PyTorch, both from the same weights and draws, and the
table has the largest relative difference among the first losses.
"""

import argparse
import glob
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks import script_data
from benchmarks.tables import header, row

COMPARED_LOSSES = 3


class Script(NamedTuple):
    repository: str
    name: str
    folder: str
    command: str
    steps: int = 0  # a script that trains for long is stopped after so many backward passes


_WORDS = "--data ../words --epochs 1 --emsize 16 --nhid 16 --bptt 8 --dropout 0 --lr 1"
_GPT = "--device=cpu --dataset=letters --n_layer=2 --n_head=2 --n_embd=16 --block_size=16 --batch_size=4 --eval_iters=2"
_GPT += " --eval_interval=3 --gradient_accumulation_steps=2 --warmup_iters=1"
_GENERATE = "generate.py --data ../words --words 5"
_STYLE = "neural_style/neural_style.py"
# A script that reads a checkpoint follows the one that writes it, and has its name in front.
SCRIPTS = [
    Script("examples", "dcgan", "dcgan", "main.py --dataset fake --dry-run --batchSize 4 --ngf 8 --ndf 8 --workers 1"),
    Script("examples", "fast_neural_style", "fast_neural_style", f"{_STYLE} train --dataset ../photos/train --epochs 1 "
           "--style-image ../photos/train/0/0.jpg --save-model-dir . --image-size 32 --batch-size 2"),
    Script("examples", "fast_neural_style eval", "fast_neural_style",
           f"{_STYLE} eval --content-image ../photos/train/0/0.jpg --model *.model --output-image out.jpg"),
    Script("examples", "gat", "gat", "main.py --epochs 3 --hidden-dim 4 --num-heads 2"),
    Script("examples", "gcn", "gcn", "main.py --epochs 3"),
    Script("examples", "imagenet", "imagenet", "main.py ../photos --epochs 1 -b 3 -j 1 --lr 0.001"),
    Script("examples", "mnist", "mnist", "main.py --epochs 1 --save-model"),
    Script("examples", "mnist_forward_forward", "mnist_forward_forward", "main.py --epochs 3"),
    Script("examples", "mnist_hogwild", "mnist_hogwild", "main.py --epochs 1"),
    Script("examples", "mnist_rnn", "mnist_rnn", "main.py --epochs 1"),
    Script("examples", "regression", "regression", "main.py"),
    Script("examples", "actor_critic", "reinforcement_learning", "actor_critic.py", 5),
    Script("examples", "reinforce", "reinforcement_learning", "reinforce.py", 5),
    Script("examples", "siamese_network", "siamese_network", "main.py --epochs 1 --lr 0.01"),
    Script("examples", "super_resolution", "super_resolution", "main.py --upscale_factor 4 --batchSize 2 --nEpochs 1"),
    Script("examples", "super_resolution resolve", "super_resolution",
           "super_resolve.py --input_image ../photos/train/0/0.jpg --model model_epoch_1.pth --output_filename a.png"),
    Script("examples", "time_sequence data", "time_sequence_prediction", "generate_sine_wave.py"),
    Script("examples", "time_sequence", "time_sequence_prediction", "train.py --steps 1"),
    Script("examples", "vae", "vae", "main.py --epochs 1 --batch-size 64"),
    *(
        Script("examples", f"word_language_model {model}{use}", "word_language_model", command)
        for model in ("LSTM", "GRU", "RNN_TANH", "Transformer")
        for use, command in (("", f"main.py --model {model} {_WORDS}"), (" generate", _GENERATE))
    ),
    Script("examples", "word_language_model to ONNX", "word_language_model", f"main.py {_WORDS} --onnx-export a.onnx"),
    Script("nanoGPT", "nanoGPT train", ".", f"train.py {_GPT} --max_iters=3 --compile=False"),
    Script("nanoGPT", "nanoGPT resumed and compiled", ".", f"train.py {_GPT} --max_iters=6 --init_from=resume"),
    Script("nanoGPT", "nanoGPT sample", ".", "sample.py --device=cpu --num_samples=1 --max_new_tokens=20 --start=a"),
    Script("minGPT", "minGPT adder", ".", "projects/adder/adder.py --trainer.max_iters=3 --data.ndigit=1"),
    Script("minGPT", "minGPT chargpt", ".", "projects/chargpt/chargpt.py --trainer.max_iters=3 "
           "--model.model_type=gpt-nano --data.block_size=16"),
    Script("cleanrl", "CleanRL ppo", ".", "cleanrl/ppo.py --total-timesteps 128 --num-steps 16"),
    Script("cleanrl", "CleanRL dqn", ".", "cleanrl/dqn.py --total-timesteps 200 --learning-starts 150"),
    Script("cleanrl", "CleanRL c51", ".", "cleanrl/c51.py --total-timesteps 200 --learning-starts 150"),
    Script("cleanrl", "CleanRL sac", ".", "cleanrl/sac_continuous_action.py --env-id Pendulum-v1 --total-timesteps 24 "
           "--learning-starts 20 --batch-size 8 --buffer-size 100"),
    Script("cifar", "pytorch-cifar", ".", "main.py --lr 0.001", 3),
    *(Script("nlp", f"nlp-tutorial {name}", f"{number}.{name}", f"{name}.py", 3)
      for number, name in (("4-1", "Seq2Seq"), ("5-1", "Transformer"), ("5-2", "BERT"))),
    *(Script("gan", f"PyTorch-GAN {name}", f"implementations/{name}", f"{name}.py --batch_size 8", 3)
      for name in ("wgan_gp", "acgan")),
    *(Script("tutorial", f"pytorch-tutorial {name}", f"tutorials/{level}/{name}", "main.py", 3)
      for level, name in (("02-intermediate", "bidirectional_recurrent_neural_network"),
                          ("03-advanced", "variational_autoencoder"))),
]  # fmt: skip


def with_our_imports(source: str) -> str:
    """`torch` becomes `hybrid`, and `torchvision` becomes `hybrid.vision`, in import statements alone."""
    for theirs, ours in (("torch", "hybrid"), ("torchvision", "hybrid.vision")):
        source = re.sub(rf"(?m)^(\s*from ){theirs}\b", rf"\1{ours}", source)
        source = re.sub(rf"(?m)^(\s*import ){theirs}\b([\w.]* as )", rf"\1{ours}\2", source)
        source = re.sub(rf"(?m)^(\s*import ){theirs}(\.[\w.]+)", rf"\1{ours}\2, {ours} as {theirs}", source)
        source = re.sub(rf"(?m)^(\s*import ){theirs}\b", rf"\1{ours} as {theirs}", source)
    return source


def prepare(repository: str, clone: Path, copy: Path, library: str) -> None:
    shutil.copytree(clone, copy, ignore=shutil.ignore_patterns(".git"))
    for path in copy.rglob("*.py") if library == "hybrid" else ():
        path.write_text(with_our_imports(path.read_text("utf-8")), "utf-8")
    script_data.make(repository, copy)


def run(script: Script, copy: Path, library: str, pinned: bool) -> tuple[str, list[float]]:
    """How the script ended, and its losses."""
    folder, report = copy / script.folder, copy / "losses.json"
    report.write_text("[]")
    words = [(glob.glob(each, root_dir=folder) or [each])[0] for each in script.command.split()]
    harness = Path(__file__).with_name("script_harness.py")
    paths = os.pathsep.join([str(copy), str(harness.parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "MPLBACKEND": "Agg", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    command = [sys.executable, harness, library, str(int(pinned)), str(script.steps), report, *words]
    job = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if job.returncode:
        print(f"{script.name} on {library}:\n{job.stderr[-700:]}", file=sys.stderr)
        return f"fails: {job.stderr.strip().rpartition(chr(10))[2][:120]}", []
    return f"runs its first {script.steps} steps" if script.steps else "runs", json.loads(report.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="only the scripts whose names start so")
    for repository in dict.fromkeys(each.repository for each in SCRIPTS):
        parser.add_argument(f"--{repository}", type=Path, metavar="FOLDER")
    parser.add_argument("--compare", action="store_true")
    options = parser.parse_args()
    header("Script", "Result", "Backward passes", "Losses differ by")
    with tempfile.TemporaryDirectory() as scratch:
        for script in SCRIPTS:
            clone = getattr(options, script.repository)
            if clone is None or not script.name.startswith(tuple(options.names) or ""):
                continue
            copies = {library: Path(scratch, library, script.repository) for library in ("hybrid", "torch")}
            for library, copy in copies.items():
                if not copy.exists() and (library == "hybrid" or options.compare):
                    prepare(script.repository, clone, copy, library)
            result, ours = run(script, copies["hybrid"], "hybrid", options.compare)
            difference = ""
            if options.compare and (ours or script.name.endswith(" data")):
                ending, theirs = run(script, copies["torch"], "torch", True)
                pairs = list(zip(ours, theirs, strict=False))[:COMPARED_LOSSES]
                errors = [abs(a - b) / max(abs(b), 1e-6) for a, b in pairs]
                difference = f"{max(errors):.0e}" if errors else f"PyTorch {ending}" if ours else ""
            row(script.name, result, len(ours), difference)


if __name__ == "__main__":
    main()
