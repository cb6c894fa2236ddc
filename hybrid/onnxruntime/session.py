"""`InferenceSession`: a model that takes and gives values as ONNX Runtime does."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hybrid.compiler.program import Program
from hybrid.ir.base.errors import Error, FormatError
from hybrid.onnx.declarations import Declared, Summary, item_name, lengths_name
from hybrid.onnxruntime import errors
from hybrid.onnxruntime.descriptions import ModelMetadata, NodeArg, described
from hybrid.onnxruntime.feeds import checked_feed
from hybrid.onnxruntime.held_model import HeldModel
from hybrid.onnxruntime.options import RunOptions, SessionOptions
from hybrid.onnxruntime.process import CPU, chosen_provider
from hybrid.onnxruntime.values import IOBinding, OrtValue
from hybrid.onnxruntime.variants import Variants
from hybrid.runtime.base.backend import Options
from hybrid.runtime.base.files import replacing
from hybrid.runtime.base.oversight import overseen_by
from hybrid.runtime.kept_programs import Source, source_of

if TYPE_CHECKING:
    from hybrid.onnx.model import Model


class _Route(NamedTuple):
    """The short way into the program that served the last call."""

    program: Program | None
    attempt: Callable[..., Any] | None  # gives None unless the arrays are just right
    inputs: tuple[str, ...]
    outputs: dict[str, Callable[[Sequence[Any]], Any]]  # each of the model's, from the program's results
    is_plain: bool  # whether those are the same


class InferenceSession:
    """A compiled ONNX model, from its path or its bytes. Any number of threads may call it at once.

    It runs on the first of `providers` that exists here, and never on another.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        disabled_optimizers: Any = None,
        enable_fallback: bool = True,
        read_config_from_model: bool = False,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"expected a model's path or its bytes, got {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"expected this module's SessionOptions, got {type(sess_options)}")
        self._options = sess_options or SessionOptions()
        if self._options.enable_profiling:
            raise errors.NotImplemented("enable_profiling is not supported; `hybrid inspect` times a model's kernels")
        if read_config_from_model:
            raise errors.NotImplemented("read_config_from_model is not supported")
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        provider, settings, source = chosen_provider(providers, provider_options), self._options, None
        if provider == CPU and self._model_path and not (settings._initializers or settings.optimized_model_filepath):
            source = source_of(self._model_path, ("session", [*settings._sizes.items()]))
        self._model = HeldModel(path_or_bytes)
        self._build(provider, source)
        self._model.digests.update(source.files.digests if source else {})

    def _build(self, provider: str, source: Source | None = None) -> None:
        threads = self._options.intra_op_num_threads if self._options.intra_op_num_threads > 0 else None
        options = Options("cpu", threads=threads) if provider == CPU else Options("gpu")
        try:
            if source and source.note:
                summary, variants, program = self._found(options, source)
            else:
                summary, variants, program = self._read(options, source)
        except FormatError as error:
            raise errors.InvalidProtobuf(str(error)) from error
        except errors.TRANSLATED as error:
            raise errors.translated(error) from error
        self._provider, self._variants, inputs = provider, variants, self._sized(summary)
        self._required = [name for name in inputs if name not in summary.initialised]
        self._overridable = [name for name in inputs if name in summary.initialised and summary.ir_version > 3]
        self._outputs, self._about = summary.outputs, ModelMetadata(*summary.about)
        self._inputs = {name: inputs[name] for name in (*self._required, *self._overridable)}
        self._ports = {port.name: port for port in program.outputs} if program else {}
        self._route = self._route_into(program, self._required) if program else _Route(None, None, (), {}, False)

    def _sized(self, summary: Summary) -> dict[str, Declared]:
        return {each.name: _with_sizes(each, self._options._sizes) for each in summary.inputs}

    def _found(self, options: Options, source: Source) -> tuple[Summary, Variants, Program | None]:
        """From the cache, without reading the model."""
        summary: Summary = source.note
        inputs = self._sized(summary)
        variants = Variants(self._model.opened, inputs, {}, options)
        return summary, variants, variants.kept_general(source, [x for x in inputs if x not in summary.initialised])

    def _read(self, options: Options, source: Any) -> tuple[Summary, Variants, Program | None]:
        from hybrid.onnx.survey import check_supported

        settings = self._options
        with self._model.opened() as model:
            try:
                check_supported(model)
                if source:
                    source.files.note(model.external_locations())
                weights = {name: x for name, x in settings._initializers.items() if name in model.graph.weights}
                variants = Variants(self._model.opened, self._sized(model.summary), weights, options)
                program = variants.general(model, source and source._replace(note=model.summary))
            except errors.TRANSLATED as error:
                raise errors.translated(error) from error
            if settings.optimized_model_filepath:
                self._write_copy(model, Path(settings.optimized_model_filepath))
            return model.summary, variants, program

    def _write_copy(self, model: Model, path: Path) -> None:
        """Programs load this file next time. What makes that quick here is the cache."""
        if model.external_files() or self._options._initializers:
            raise errors.NotImplemented("optimized_model_filepath needs a model whose file holds all its weights")
        content = self._model_bytes or Path(str(self._model_path)).read_bytes()
        with replacing(path) as stream:
            stream.write(content)

    def _route_into(self, program: Program, fed: Iterable[str]) -> _Route:
        names = [port.name for port in program.outputs]
        outputs = {each.name: _reader(each, program) for each in self._outputs}
        is_plain = names == list(outputs) and all(isinstance(each, itemgetter) for each in outputs.values())
        inputs = tuple(port.name for port in program.inputs)
        # A program that has a constant or nothing for an input must not take calls that give another.
        is_whole = set(fed) == set(inputs) and program.labels.keys().isdisjoint(inputs)
        return _Route(program, program._attempt() if is_whole else None, inputs, outputs, is_plain)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all. A tensor is an array, a sequence a list, a map a dictionary, nothing None."""
        if run_options is not None:

            def check_flag(_: int = 0) -> None:
                if run_options.terminate:
                    raise errors.Fail("the call was ended, since its options have the terminate flag")

            check_flag()
            with overseen_by(check_flag):
                return self.run(output_names, input_feed)
        _, attempt, inputs, outputs, is_plain = self._route
        results = None
        if attempt and len(input_feed) == len(inputs):
            try:  # noqa: SIM105 (`suppress` would take as long as the call)
                results = attempt(*map(input_feed.get, inputs))
            except errors.TRANSLATED:
                pass  # the long way explains the error, or finds a program that fits
        if results is None:
            (*_, outputs, is_plain), results = self._run_checked(input_feed)
        results = list(results) if type(results) is tuple else [results]
        if is_plain and not output_names:
            return results
        try:
            readers = [outputs[name] for name in output_names or outputs]
        except KeyError as error:
            raise errors.InvalidArgument(f"the model has no output {error}; its outputs are {list(outputs)}") from None
        return [read(results) for read in readers]

    def _run_checked(self, given: Mapping[str, Any]) -> tuple[_Route, Any]:
        feed = {name: None for name in self._required if self._inputs[name].kind == "optional"}
        if missing := [name for name in self._required if name not in given and name not in feed]:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(given)}).")
        if unknown := [name for name in given if name not in self._inputs]:
            raise errors.InvalidArgument(f"the model has no input {unknown[0]!r}; its inputs are {list(self._inputs)}")
        try:
            feed |= {name: checked_feed(self._inputs[name], value) for name, value in given.items()}
            program, results = self._variants.run(feed)
        except errors.TRANSLATED as error:
            raise errors.translated(error) from error
        if (route := self._route).program is not program:
            route = self._route = self._route_into(program, feed)
        return route, results

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, with wrapped values."""
        feed = {name: value._value for name, value in input_dict_ort_values.items()}
        return list(map(OrtValue, self.run(output_names, feed, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on a thread of its own, which then calls `callback(results, user_data, error)`. No error is ""."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                results, problem = self.run(output_names, feed, run_options), ""
            except Exception as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        """An empty binding for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Reads the bound inputs, and then writes the bound outputs. One buffer may be both."""
        if iobinding._session is not self:
            raise ValueError("a binding must be used with the session that made it")
        if not iobinding._destinations:
            raise RuntimeError("at least one output must be bound")
        try:
            results = self.run(list(iobinding._destinations), iobinding._inputs, run_options)
        except (Error, ValueError) as error:
            raise RuntimeError(str(error)) from error
        iobinding._deliver(results)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a call must give."""
        return [described(self._inputs[name]) for name in self._required]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a call may leave out. The first call that gives one compiles another program."""
        return [described(self._inputs[name]) for name in self._overridable]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which `run` gives them."""
        return [described(each, self._ports.get(each.name)) for each in self._outputs]

    def get_modelmeta(self) -> ModelMetadata:
        """What the file says about itself."""
        return deepcopy(self._about)

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self._options

    def get_providers(self) -> list[str]:
        """A list of the one provider that the session runs on."""
        return [self._provider]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The provider's options by its name, which are always empty."""
        return {self._provider: {}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        """Compiles the model again, if the provider changes."""
        if (provider := chosen_provider(providers, provider_options)) != self._provider:
            self._build(provider)

    def disable_fallback(self) -> None:
        """Does nothing, since a session never falls back on another provider."""

    def enable_fallback(self) -> None:
        """Changes nothing: a provider's failure is always an error."""


def _with_sizes(declared: Declared, sizes: Mapping[str, int]) -> Declared:
    shape = declared.shape and tuple(
        sizes.get(size, size) if isinstance(size, str) else size for size in declared.shape
    )
    return declared._replace(shape=shape)


def _reader(declared: Declared, program: Program) -> Callable[[Sequence[Any]], Any]:
    """How one of the model's outputs is put together from the program's."""
    name, positions = declared.name, {port.name: n for n, port in enumerate(program.outputs)}
    if name in program.labels:
        order = np.argsort(np.array(program.labels[name], object), kind="stable")
        keys, at = [program.labels[name][n] for n in order], positions[name]
        if keys == list(program.labels[name]):
            return lambda results: [dict(zip(keys, row)) for row in results[at].tolist()]  # noqa: B905 (it costs 15%)
        return lambda results: [dict(zip(keys, row, strict=True)) for row in results[at][:, order].tolist()]
    if declared.is_sequence and lengths_name(name) in positions:
        at, lengths = positions[name], positions[lengths_name(name)]
        return lambda results: np.split(results[at], results[lengths].cumsum())[:-1]
    if name in positions:
        at = positions[name]
        return (lambda results: list(map(np.asarray, results[at]))) if declared.is_sequence else itemgetter(at)
    items: list[int] = []
    while item_name(name, len(items)) in positions:
        items.append(positions[item_name(name, len(items))])
    if items or name in program._interface.empty_sequences:
        return lambda results: [results[at] for at in items]
    return lambda results: None
