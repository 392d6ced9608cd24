"""The public functions. Each imports its machinery when called, so `import irconv` is quick."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from irconv import backends
from irconv.batching.summary import BatchReport
from irconv.core.files.paths import usable
from irconv.driver.report import Report
from irconv.matching.result import TransferReport
from irconv.options import CheckOptions, Options, SourceOptions
from irconv.verification.result import VerifyReport

if TYPE_CHECKING:
    import keras
    import onnx
    import torch

    from irconv.debug.difference import DiffReport
    from irconv.driver.inspection import InspectReport
    from irconv.driver.reduce.search import ReduceReport

    AnyModel: TypeAlias = (
        str | Path | onnx.ModelProto | keras.Model | torch.nn.Module | torch.export.ExportedProgram
    )


def build(
    source: AnyModel,
    target: str,
    output: str | Path | None = None,
    *,
    inputs: Sequence[str] = (),
    output_tensors: Sequence[str] = (),
    fix: Mapping[str, Any] | None = None,
    rename: Mapping[str, str] | None = None,
    weights: str | Path | None = None,
    arguments: Mapping[str, Any] | None = None,
    custom_objects: Mapping[str, Any] | str | Path | None = None,
    trust: bool = False,
    assume: Sequence[str] = (),
    signature: str | None = None,
    kv_cache: bool = False,
    precision: str | None = None,
    trainable: bool = False,
    drop_training: Sequence[str] = (),
    io_layout: Literal["native", "keep"] = "native",
    passes: Sequence[str] | None = None,
    skip_passes: Sequence[str] = (),
    dump_passes: str | Path | None = None,
    data: str | Path | Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    min_snr: float | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    verify: bool = True,
    timeout: float | None = None,
    force: bool = False,
    edit: str | Callable[[Any], object] | None = None,
    plugins: Sequence[str | Path] = (),
    html: str | Path | None = None,
) -> Report:
    """Compile a model into a folder, and check the files there against the source.

    Args:
        source: A model's file or folder, a PyTorch class or factory as `"net.py:Net"` or
            `"package.module:factory"`, or a live model. It is never changed.
        target: `"torch"`, `"keras"`, `"tf"`, `"onnx"`, `"torchscript"`, `"savedmodel"`,
            `"tflite"`, `"gluon"` or `"npy"`.
        output: The folder, replaced whole or not at all. By default `<source stem>_<target>`.
        inputs: The inputs in order, each as `NAME[:SHAPE[:DTYPE]]`, such as `"x:Nx3x200x200"`.
        output_tensors: The outputs in order.
        fix: Values for the inputs that become constants, or for the parameters of `forward`.
        rename: New names for inputs and outputs, by their old ones.
        weights: For a PyTorch class, a state dict, a checkpoint, or a folder or index of shards.
            For a Keras architecture in JSON, its `.h5` file.
        arguments: Keyword arguments for a PyTorch class or factory.
        custom_objects: The classes and functions of your own that a Keras file names, by name,
            or a Python file that defines them.
        trust: Allow a file whose loading can run code.
        assume: Conditions on the free sizes, such as `"H % 32 == 0"`, that the result may rely on.
        signature: Which signature of a SavedModel or TFLite file to read.
        kv_cache: Give a Hugging Face decoder inputs and outputs for its keys and values.
        precision: `"float32"`, `"float16"` or `"bfloat16"`: the dtype of the weights, the
            arithmetic and the float ports. By default the source's own. The `tflite` target takes
            `"float16"`, `"int8-weights"` and `"int8"`, and keeps float32 ports.
        trainable: Build a model that trains as the source does, and check that too.
        drop_training: Layers or modules whose training behaviour may go, where the target cannot
            express it.
        io_layout: Whether feature maps take the target's layout or keep the source's.
        passes: The passes to run in place of the default ones.
        skip_passes: Passes to leave out.
        dump_passes: A folder for the graph after each pass.
        data: Real inputs to verify with, by name and in the source's layout: an `.npz` file, or a
            mapping of arrays. They also give a PyTorch model's shapes where `inputs` does not.
            For `"int8"` they are the samples to calibrate on, along the first axis.
        tolerance: The largest error, relative to the expected tensor's largest magnitude.
        min_snr: The least signal-to-noise ratio in dB that a lossy `precision` may leave. By
            default 20.
        device: Where onnxruntime runs the source.
        verify: Whether to check the numbers.
        timeout: The seconds after which a verification run is given up.
        force: Replace `output` even if it holds edited files or someone else's, and `html` even if
            it is no page of irconv's.
        edit: A function, or `"FILE.py:FUNCTION"`, that changes the imported graph in place. It
            gets an `onnx_graphsurgeon.Graph`. The edited graph is then the reference.
        plugins: Python files that add passes, decompositions or targets.
        html: A file for a page that shows the verdict, the errors, the graph and the passes.

    Raises:
        IrconvError: One of its subclasses, with the cause and the next step.
    """
    options = Options.of(locals())
    if verify and target in backends.NAMES and target != "npy":
        from irconv.verification import pool

        pool.start_early(target)
    from irconv.driver import build

    return build.run(source, options)


def verify(
    source: AnyModel,
    other: AnyModel,
    *,
    inputs: Sequence[str] = (),
    output_tensors: Sequence[str] = (),
    fix: Mapping[str, Any] | None = None,
    rename: Mapping[str, str] | None = None,
    weights: str | Path | None = None,
    arguments: Mapping[str, Any] | None = None,
    custom_objects: Mapping[str, Any] | str | Path | None = None,
    trust: bool = False,
    assume: Sequence[str] = (),
    signature: str | None = None,
    kv_cache: bool = False,
    precision: str | None = None,
    other_inputs: Sequence[str] = (),
    other_output_tensors: Sequence[str] = (),
    other_fix: Mapping[str, Any] | None = None,
    other_weights: str | Path | None = None,
    other_arguments: Mapping[str, Any] | None = None,
    data: str | Path | Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    min_snr: float | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    timeout: float | None = None,
    force: bool = False,
    edit: str | Callable[[Any], object] | None = None,
    plugins: Sequence[str | Path] = (),
    html: str | Path | None = None,
) -> VerifyReport:
    """Check a built folder, edited or not, or a second model of any format against the source.

    The keywords are those of `build`, and those that start with `other_` are for a second model.
    A folder remembers its `inputs`, `output_tensors`, `fix`, `rename`, `assume`, `signature`,
    `precision` and `min_snr`.

    Raises:
        VerificationError: On a mismatch. Its `report.first_divergence` is the source's name of the
            first tensor that differs.
        IrconvError: Another of its subclasses, with the cause and the next step.
    """
    from irconv.driver import verify

    return verify.run(
        source, other, CheckOptions.of(locals()), SourceOptions.of(locals(), "other_")
    )


def transfer(
    source: AnyModel,
    into: str | Path | keras.Model | torch.nn.Module,
    output: str | Path | None = None,
    *,
    into_arguments: Mapping[str, Any] | None = None,
    mapping: str | Path | Mapping[str, str] | None = None,
    inputs: Sequence[str] = (),
    output_tensors: Sequence[str] = (),
    fix: Mapping[str, Any] | None = None,
    rename: Mapping[str, str] | None = None,
    weights: str | Path | None = None,
    arguments: Mapping[str, Any] | None = None,
    custom_objects: Mapping[str, Any] | str | Path | None = None,
    trust: bool = False,
    assume: Sequence[str] = (),
    signature: str | None = None,
    edit: str | Callable[[Any], object] | None = None,
    plugins: Sequence[str | Path] = (),
    data: str | Path | Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    timeout: float | None = None,
    force: bool = False,
) -> TransferReport:
    """Put a model's weights into one that you wrote, and check that the two then agree.

    Args:
        source: Anything that `build` takes. It is never changed.
        into: A live PyTorch module or Keras model, which is filled in place; a class or
            factory as `"net.py:Net"` or `"package.module:factory"`; a saved Keras model; or a
            Hugging Face folder.
        output: The file for the weights: a state dict or `.safetensors` for PyTorch, a
            `.weights.h5` for Keras, a new folder for a Hugging Face one. A live model needs none.
        into_arguments: Keyword arguments for the class or factory of `into`.
        mapping: A TOML file, or the names of the source's weights by those of yours. It settles
            which layer is which where the dataflow does not.
        force: Replace `output` even if it holds something other than weights alone.

    The other options are those of `build`.

    Raises:
        VerificationError: The models differ. The message names the layer and the setting, and so
            do the `differences` of its `report`.
        IrconvError: Another of its subclasses. In every case nothing is written or changed.
    """
    from irconv.driver import transfer

    request = transfer.Request(
        source=source,
        into=into,
        options=CheckOptions.of(locals()),
        output=None if output is None else usable(output),
        into_arguments=into_arguments or {},
        mapping=mapping if mapping is None or isinstance(mapping, Mapping) else usable(mapping),
    )
    return transfer.run(request)


def inspect(
    source: AnyModel,
    target: str | None = None,
    *,
    inputs: Sequence[str] = (),
    output_tensors: Sequence[str] = (),
    fix: Mapping[str, Any] | None = None,
    weights: str | Path | None = None,
    arguments: Mapping[str, Any] | None = None,
    custom_objects: Mapping[str, Any] | str | Path | None = None,
    trust: bool = False,
    assume: Sequence[str] = (),
    signature: str | None = None,
    kv_cache: bool = False,
    precision: str | None = None,
    trainable: bool = False,
    edit: str | Callable[[Any], object] | None = None,
    plugins: Sequence[str | Path] = (),
) -> InspectReport:
    """A model's ports, operators, parameters, FLOPs and blocks.

    Args:
        source: Anything that `build` takes, or a built folder.
        target: Also find all that this target cannot take.

    The keywords are those of `build`.
    """
    from irconv.driver import inspection

    return inspection.run(source, target, SourceOptions.of(locals()))


def diff(
    a: AnyModel,
    b: AnyModel,
    *,
    inputs: Sequence[str] = (),
    output_tensors: Sequence[str] = (),
    fix: Mapping[str, Any] | None = None,
    weights: str | Path | None = None,
    arguments: Mapping[str, Any] | None = None,
    custom_objects: Mapping[str, Any] | str | Path | None = None,
    trust: bool = False,
    assume: Sequence[str] = (),
    signature: str | None = None,
) -> DiffReport:
    """The nodes that were added, removed or changed from `a` to `b`. Names and order do not count.

    Args:
        a: Anything that `build` takes, a dump of a pass, or a built folder.
        b: Another.

    The keywords are those of `build`, and apply to both models unless one is a built folder.
    """
    from irconv.driver import diff

    return diff.run(a, b, SourceOptions.of(locals()))


def reduce(
    source: AnyModel,
    target: str,
    output: str | Path,
    *,
    random_weights: bool = False,
    force: bool = False,
    inputs: Sequence[str] = (),
    output_tensors: Sequence[str] = (),
    fix: Mapping[str, Any] | None = None,
    weights: str | Path | None = None,
    arguments: Mapping[str, Any] | None = None,
    custom_objects: Mapping[str, Any] | str | Path | None = None,
    trust: bool = False,
    assume: Sequence[str] = (),
    signature: str | None = None,
    kv_cache: bool = False,
    precision: str | None = None,
    trainable: bool = False,
    edit: str | Callable[[Any], object] | None = None,
    io_layout: Literal["native", "keep"] = "native",
    passes: Sequence[str] | None = None,
    skip_passes: Sequence[str] = (),
    data: str | Path | Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    min_snr: float | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    verify: bool = True,
    timeout: float | None = None,
    plugins: Sequence[str | Path] = (),
) -> ReduceReport:
    """Shrink a model whose build is refused, crashes or mismatches to few nodes that still do.

    Args:
        source: Anything that `build` takes.
        target: The one whose build fails.
        output: The ONNX file to write. Inputs that the failure needs go beside it.
        random_weights: Replace weights, inputs and names, so that the file can be shared.
        force: Replace `output` even if it is no ONNX file.

    The other keywords are those of `build`. Give them as the failing build had them.

    Raises:
        UsageError: The build does not fail, or does not with random weights.
    """
    from irconv.driver.reduce import search

    return search.run(source, Options.of(locals()), random_weights)


def batch(
    manifest: str | Path,
    *,
    jobs: int | None = None,
    rerun_failed: bool = False,
    summary: str | Path | None = None,
    junit: str | Path | None = None,
    scheduler: str | None = None,
    force: bool = False,
    check: bool = True,
) -> BatchReport:
    """Run the builds of a manifest, each in its own process. One that fails stops no other.

    Args:
        manifest: A TOML file with a `[[build]]` table of `irconv.build`'s keywords for each.
        jobs: How many builds run at once. By default one, or as many as the cluster takes.
        rerun_failed: Leave out those that the summary lists as built, unless they have changed.
        summary: The JSON summary. By default `<manifest stem>.summary.json`, beside the manifest.
        junit: A file for a summary in JUnit XML.
        scheduler: The address of a Dask scheduler, whose workers see the same files.
        force: Let the summaries replace files of another kind. Each build has its own `force`.
        check: Whether to raise, once all builds have ended, if any failed.

    Raises:
        UsageError: The manifest is wrong. No build has started.
        IrconvError: With `check`, the subclass for the highest exit code among the builds, or a
            `RuntimeError` if one crashed. The message gives every failure.
    """
    from irconv.batching import running

    request = running.Request(
        manifest=usable(manifest),
        jobs=jobs,
        rerun_failed=rerun_failed,
        summary=None if summary is None else usable(summary),
        junit=None if junit is None else usable(junit),
        scheduler=scheduler,
        force=force,
    )
    report = running.run(request)
    if check:
        running.require_success(report)
    return report


def list_passes(*, plugins: Sequence[str | Path] = ()) -> list[dict[str, Any]]:
    """Each pass's `name`, `summary` and whether it is `required`, in their default order."""
    from irconv.driver import catalogue

    return catalogue.passes(SourceOptions.of(locals()))


def list_ops(
    target: str | None = None, *, plugins: Sequence[str | Path] = ()
) -> dict[str, dict[str, dict[str, Any]]]:
    """By operator and then by target, a `status` and the `limits`: the forms that are refused.

    The status is `"native"`, `"decomposed"` (into other operators) or `"missing"`.
    """
    from irconv.driver import catalogue

    return catalogue.operators(target, SourceOptions.of(locals()))
