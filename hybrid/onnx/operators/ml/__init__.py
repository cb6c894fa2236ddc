"""The operators of the domain `ai.onnx.ml`. Importing a module registers its operators.

Where the standard is vague, as on two classes with one score, they do what ONNX Runtime does, since converters are
written against that.
"""

from hybrid.onnx.operators.ml import features, linear, ngrams, trees  # noqa: F401
