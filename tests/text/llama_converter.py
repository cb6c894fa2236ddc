"""Converts folders with llama.cpp's own code, which needs its own version of `gguf` and so a process of its own.

python llama_converter.py LLAMA_SOURCE FOLDER...
"""

import sys
from pathlib import Path


def convert(folder):
    import conversion
    import gguf

    settings = conversion.ModelBase.load_hparams(folder, False)

    class Model(conversion.get_model_class(settings["architectures"][0])):
        model_arch = conversion.get_model_class(settings["architectures"][0]).model_arch

        def set_vocab(self):
            self._set_vocab_gpt2()

        def get_vocab_base_pre(self, tokenizer):
            """The converter knows only published tokenizers."""
            return "gpt-2"

    Model(folder, gguf.LlamaFileType.ALL_F32, folder.with_suffix(".gguf")).write()


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], str(Path(sys.argv[1], "gguf-py"))]
    for each in sys.argv[2:]:
        convert(Path(each))
