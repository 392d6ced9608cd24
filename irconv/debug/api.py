"""`inspect`, `diff` and `reduce`. Each imports its machinery when called."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from irconv.options import Options, SourceOptions
from irconv.plugins import loaded

if TYPE_CHECKING:
    from irconv.debug.difference import Difference
    from irconv.debug.inspection import Inspection
    from irconv.debug.reduction import Reduction


def inspect(
    source: object,
    target: str | None = None,
    *,
    plugins: Sequence[str | Path] = (),
    **options: Any,
) -> Inspection:
    """A model's ports, operators, parameters, FLOPs and blocks.

    Args:
        source: As for `build`.
        target: Also find all that this target cannot take.
        plugins: As for `build`.
        options: Those of `build` that say how to read a source: `inputs`, `output_tensors`,
            `fix`, `weights`, `arguments`, `custom_objects`, `trust`, `edit` and `trainable`.
    """
    from irconv.debug import inspection

    with loaded(plugins):
        return inspection.run(source, target, SourceOptions.of(**options))


def diff(a: object, b: object, **options: Any) -> Difference:
    """The nodes that were added, removed or changed from `a` to `b`. Names and order do not count.

    Args:
        a: A source as for `build`, or a dump of a pass.
        b: Another.
        options: As for `inspect`. They apply to both models.
    """
    from irconv.debug import difference

    return difference.run(a, b, SourceOptions.of(**options))


def reduce(
    source: object,
    target: str,
    output: str | Path,
    *,
    random_weights: bool = False,
    io_layout: Literal["native", "keep"] = "native",
    plugins: Sequence[str | Path] = (),
    **options: Any,
) -> Reduction:
    """Shrink a model whose build is refused, crashes or mismatches to few nodes that still do.

    Args:
        source: As for `build`.
        target: The one whose build fails.
        output: The ONNX file to write. Inputs that the failure needs go beside it.
        random_weights: Replace weights, inputs and names, so that the file can be shared.
        io_layout: As for `build`.
        plugins: As for `build`.
        options: Those of `inspect`, and `passes`, `skip_passes`, `data`, `tolerance`, `device`,
            `timeout` and `verify`, as the failing build had them.

    Raises:
        UsageError: The build does not fail, or does not with random weights.
    """
    from irconv.debug import reduction

    chosen = Options.of(target=target, output=output, io_layout=io_layout, **options)
    with loaded(plugins):
        return reduction.run(source, chosen, random_weights)
