"""The public functions. Each imports its machinery when called, so `import irconv` is quick."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from irconv import backends, command
from irconv.options import CheckOptions, Options, SourceOptions, check_choice
from irconv.report import Report

if TYPE_CHECKING:
    import keras
    import onnx
    import torch

    from irconv.verification.result import VerifyReport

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
    trainable: bool = False,
    drop_training: Sequence[str] = (),
    io_layout: Literal["native", "keep"] = "native",
    passes: Sequence[str] | None = None,
    skip_passes: Sequence[str] = (),
    dump_passes: str | Path | None = None,
    data: str | Path | None = None,
    tolerance: float | None = None,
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
        fix: Values for the inputs that become constants.
        rename: New names for inputs and outputs, by their old ones.
        weights: A state dict or safetensors file for a PyTorch class.
        arguments: Keyword arguments for a PyTorch class or factory.
        custom_objects: The classes and functions of your own that a Keras file names, by name,
            or a Python file that defines them.
        trust: Allow a file whose loading can run code.
        assume: Conditions on the free sizes, such as `"H % 32 == 0"`, that the result may rely on.
        signature: Which signature of a SavedModel or TFLite file to read.
        trainable: Build a model that trains as the source does, and check that too.
        drop_training: Layers or modules whose training behaviour may go, where the target cannot
            express it.
        io_layout: Whether feature maps take the target's layout or keep the source's.
        passes: The passes to run in place of the default ones.
        skip_passes: Passes to leave out.
        dump_passes: A folder for the graph after each pass.
        data: An `.npz` file of real inputs to verify with, by name, in the source's layout.
        tolerance: The largest error, relative to the expected tensor's largest magnitude.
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
    options = Options.of(
        target=target,
        output=output,
        inputs=inputs,
        output_tensors=output_tensors,
        fix=fix,
        rename=rename,
        weights=weights,
        arguments=arguments,
        custom_objects=custom_objects,
        trust=trust,
        assume=assume,
        signature=signature,
        trainable=trainable,
        drop_training=drop_training,
        io_layout=io_layout,
        passes=passes,
        skip_passes=skip_passes,
        dump_passes=dump_passes,
        data=data,
        tolerance=tolerance,
        device=device,
        verify=verify,
        timeout=timeout,
        force=force,
        edit=edit,
        html=html,
    )
    with command.running(plugins, options):
        from irconv import pipeline

        options.check_page([source], plugins)
        return pipeline.run(source, options)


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
    other_inputs: Sequence[str] = (),
    other_output_tensors: Sequence[str] = (),
    other_fix: Mapping[str, Any] | None = None,
    other_weights: str | Path | None = None,
    other_arguments: Mapping[str, Any] | None = None,
    data: str | Path | None = None,
    tolerance: float | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    timeout: float | None = None,
    force: bool = False,
    edit: str | Callable[[Any], object] | None = None,
    plugins: Sequence[str | Path] = (),
    html: str | Path | None = None,
) -> VerifyReport:
    """Check a built folder, edited or not, or a second model of any format against the source.

    The keywords are those of `build`, and those that start with `other_` are for a second model.
    A folder remembers its `inputs`, `output_tensors`, `fix`, `rename`, `assume` and `signature`.

    Raises:
        VerificationError: On a mismatch. Its `report.first_divergence` is the source's name of the
            first tensor that differs.
        IrconvError: Another of its subclasses, with the cause and the next step.
    """
    options = CheckOptions.of(
        inputs=inputs,
        output_tensors=output_tensors,
        fix=fix,
        rename=rename,
        weights=weights,
        arguments=arguments,
        custom_objects=custom_objects,
        trust=trust,
        assume=assume,
        signature=signature,
        data=data,
        tolerance=tolerance,
        device=device,
        timeout=timeout,
        force=force,
        edit=edit,
        html=html,
    )
    other_options = SourceOptions.of(
        inputs=other_inputs,
        output_tensors=other_output_tensors,
        fix=other_fix,
        weights=other_weights,
        arguments=other_arguments,
    )
    with command.running(plugins, options, other_options):
        from irconv import verifying

        options.check_page([source, other, other_options.weights], plugins)
        return verifying.run(source, other, options, other_options)


def list_passes(*, plugins: Sequence[str | Path] = ()) -> list[dict[str, Any]]:
    """Each pass's `name`, `summary` and whether it is `required`, in their default order."""
    with command.running(plugins):
        from irconv.passes.manager import DEFAULT_ORDER, PASSES
        from irconv.plugins import with_added

        ordered = [PASSES[name] for name in dict.fromkeys([*with_added(DEFAULT_ORDER), *PASSES])]
    return [
        {"name": item.name, "summary": item.summary, "required": item.required} for item in ordered
    ]


def list_ops(
    target: str | None = None, *, plugins: Sequence[str | Path] = ()
) -> dict[str, dict[str, dict[str, Any]]]:
    """By operator and then by target, a `status` and the `limits`: the forms that are refused.

    The status is `"native"`, `"decomposed"` (into other operators) or `"missing"`.
    """
    with command.running(plugins):
        from irconv import catalogue

        if target is not None:
            check_choice("--target", target, (*backends.MAIN, *backends.ADDED))
        return catalogue.operators(backends.MAIN if target is None else [target])
