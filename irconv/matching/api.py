"""The public function. It imports its machinery when called, so `import irconv` is quick."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from irconv import command
from irconv.core.paths import usable
from irconv.matching.result import TransferReport
from irconv.options import CheckOptions

if TYPE_CHECKING:
    import keras
    import torch

    from irconv.api import AnyModel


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
    data: str | Path | None = None,
    tolerance: float | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    timeout: float | None = None,
    force: bool = False,
) -> TransferReport:
    """Put a model's weights into one that you wrote, and check that the two then agree.

    Args:
        source: Anything that `build` takes. It is never changed.
        into: A live PyTorch module or Keras model, which is filled in place, or a class or
            factory as `"net.py:Net"` or `"package.module:factory"`.
        output: The file for the weights: a state dict or `.safetensors` for PyTorch, a
            `.weights.h5` for Keras. A live model needs none.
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
        edit=edit,
        data=data,
        tolerance=tolerance,
        device=device,
        timeout=timeout,
        force=force,
    )
    with command.running(plugins, options, arguments=into_arguments):
        from irconv.matching import steps

        request = steps.Request(
            source=source,
            into=into,
            options=options,
            output=None if output is None else usable(output),
            into_arguments=into_arguments or {},
            mapping=usable(mapping) if isinstance(mapping, str | os.PathLike) else mapping,
        )
        steps.require_pass(report := steps.run(request))
    return report
