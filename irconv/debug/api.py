"""`inspect`, `diff` and `reduce`. Each imports its machinery when called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from irconv import command
from irconv.options import Options, SourceOptions

if TYPE_CHECKING:
    from irconv.api import AnyModel
    from irconv.debug.difference import DiffReport
    from irconv.debug.inspection import InspectReport
    from irconv.debug.reduction import ReduceReport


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
    trainable: bool = False,
    edit: str | Callable[[Any], object] | None = None,
    plugins: Sequence[str | Path] = (),
) -> InspectReport:
    """A model's ports, operators, parameters, FLOPs and blocks.

    Args:
        source: Anything that `build` takes.
        target: Also find all that this target cannot take.

    The keywords are those of `build`.
    """
    options = SourceOptions.of(
        inputs=inputs,
        output_tensors=output_tensors,
        fix=fix,
        weights=weights,
        arguments=arguments,
        custom_objects=custom_objects,
        trust=trust,
        assume=assume,
        signature=signature,
        trainable=trainable,
        edit=edit,
    )
    with command.running(plugins, options):
        from irconv.debug import inspection

        return inspection.run(source, target, options)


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
        a: Anything that `build` takes, or a dump of a pass.
        b: Another.

    The keywords are those of `build`, and apply to both models.
    """
    options = SourceOptions.of(
        inputs=inputs,
        output_tensors=output_tensors,
        fix=fix,
        weights=weights,
        arguments=arguments,
        custom_objects=custom_objects,
        trust=trust,
        assume=assume,
        signature=signature,
    )
    with command.running((), options):
        from irconv.debug import difference

        return difference.run(a, b, options)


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
    trainable: bool = False,
    edit: str | Callable[[Any], object] | None = None,
    io_layout: Literal["native", "keep"] = "native",
    passes: Sequence[str] | None = None,
    skip_passes: Sequence[str] = (),
    data: str | Path | None = None,
    tolerance: float | None = None,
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
    options = Options.of(
        target=target,
        output=output,
        force=force,
        inputs=inputs,
        output_tensors=output_tensors,
        fix=fix,
        weights=weights,
        arguments=arguments,
        custom_objects=custom_objects,
        trust=trust,
        assume=assume,
        signature=signature,
        trainable=trainable,
        edit=edit,
        io_layout=io_layout,
        passes=passes,
        skip_passes=skip_passes,
        data=data,
        tolerance=tolerance,
        device=device,
        verify=verify,
        timeout=timeout,
    )
    with command.running(plugins, options):
        from irconv.debug import reduction

        return reduction.run(source, options, random_weights)
