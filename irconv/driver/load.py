"""From a source and its options to the graph that passes and tools work on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path

import onnx_ir as ir

from irconv import frontends, plugins
from irconv.core import training
from irconv.core.constraints import Constraints, assumed, size_axes
from irconv.core.errors import SourceError, UsageError
from irconv.core.host import user_code
from irconv.core.interfaces.source import DATA_INPUTS, PYTHON_VALUES, Reading, Source
from irconv.core.interfaces.target import Target
from irconv.core.shapes.symbols import ShapeError
from irconv.driver import batch_axis, machine, precision
from irconv.options import INTEGER_PRECISIONS, SourceOptions
from irconv.passes.enter import batch_norms, sizes, validity
from irconv.passes.enter.cut import cut
from irconv.passes.enter.lift import lift
from irconv.passes.enter.tidy import tidy


class Importer:
    """Imports a source. The constructor only detects its format; `enter` gives a new graph."""

    def __init__(self, given: object, options: SourceOptions, target: Target | None = None) -> None:
        """Training behaviour is imported only for a `target` that can train."""
        if options.precision in INTEGER_PRECISIONS:
            message = f"--precision {options.precision} is for a build with --target tflite."
            raise UsageError(message, option="precision")
        self.options = options
        self._trainer = target if options.trainable and target and target.trains else None
        self.source = frontends.identify(given, reading(options, self.imports_training))
        self._reference = self.source
        self._edit = None
        self._is_widened = False  # whether the graph is float32 where its source is not
        self._edit_files: list[Path] = []
        if options.edit is not None:
            from irconv.driver import editing

            self._edit, self._edit_files = editing.function(options.edit)
            self.source.files += self._edit_files

    @property
    def roles(self) -> dict[Path, str]:
        """The files that the graph comes from, as far as they are known yet."""
        roles = dict.fromkeys(self.source.files, "model")
        roles |= dict.fromkeys(self._edit_files, "edit")
        roles |= {path: "weights" for path in self.source.weight_files if path not in roles}
        for role in ("weights", "custom_objects"):
            if isinstance(path := getattr(self.options, role), Path):
                roles.setdefault(path, role)
        return dict.fromkeys(plugins.current().files, "plugin") | roles

    @property
    def imports_training(self) -> bool:
        """Whether the graph gets the source's training behaviour."""
        return self._trainer is not None

    @property
    def changed_by(self) -> str | None:
        """After `enter`: the flag that has made the graph differ from its source, if any."""
        return "--edit" if self._edit else "--precision" if self._is_widened else None

    @property
    def original(self) -> Source:
        """The source to run in its own framework. After an edit, it only checks the import."""
        return self.source if self.changed_by else self._reference

    @property
    def notes(self) -> list[str]:
        """What the report should say about the import."""
        edited = "The reference is the graph after --edit, not the source."
        return [*self.source.notes, *([edited] if self._edit else [])]

    def graph(self) -> ir.Model:
        """The entered and lifted graph, which the first pass gets."""
        return self.lift(self.enter())

    def enter(self) -> ir.Model:
        """The tidy graph with the chosen ports, in its own opset. Builds are checked against it."""
        with machine.shortages():
            model = self.source.lower()
        if inputs := model.meta.get(DATA_INPUTS):  # a built folder remembers them
            self.options = replace(self.options, inputs=inputs)
        options = self.options
        axes, applied = size_axes(model), model.meta.get(PYTHON_VALUES, ())
        tidy(model)
        if self.source.framework is not None:
            validity.check_translation(model, self.source.framework)
        chosen = SourceOptions() if self.source.selects_ports else options
        fix = {name: value for name, value in chosen.fix.items() if name not in applied}
        self._is_widened = precision.needs_widening(model, options.precision)
        if self.source.framework and any((self.changed_by, chosen.output_tensors, fix)):
            # The framework may not run what is left, so verification falls back on this graph.
            self.source.uncut_graph = model.clone()
            Constraints.of(model).attach(self.source.uncut_graph)
        if self._is_widened:
            precision.widen(model)
        renamed = {} if self._edit else options.rename
        declared = cut(model, chosen.inputs, chosen.output_tensors, fix, renamed)
        _carry_constraints(Constraints.of(model), axes, model)
        if self._edit:
            from irconv.driver import editing

            constraints, axes = Constraints.of(model), size_axes(model)
            model = editing.apply(self._edit, model)
            cut(model, (), (), {}, options.rename)
            _carry_constraints(constraints, axes, model)
        Constraints.of(model).require(assumed(options.assume, size_axes(model)))
        shapes = {name: shape.dims for name, shape in declared.items()}
        self._reference = batch_axis.free_batch(model, shapes, self.source)
        return model

    def settle_training(self, model: ir.Model, drop: Sequence[str] | None = None) -> None:
        """Before `lift`: drop or refuse what the target cannot do in training."""
        if (target := self._trainer) is not None:
            batch_norms.mark(model)
            names = self.options.drop_training if drop is None else drop
            training.settle(model, target.name, target.expresses, names)

    def lift(self, model: ir.Model) -> ir.Model:
        """Lift the graph to the opset of the passes, in place, and infer its shapes."""
        sizes.separate(model)
        try:
            lift(model)
        except ShapeError as error:
            if self._edit:
                raise UsageError(f"After --edit, the shapes do not fit. At {error}") from error
            if (self.options.inputs or self.options.fix) and self._fits_as_given():
                flag = "--input" if self.options.inputs else "--fix"
                raise UsageError(f"The model does not take this {flag}. At {error}") from error
            raise SourceError(f"The model's shapes do not fit together. At {error}") from error
        validity.check_dtypes(model)
        return model

    def _fits_as_given(self) -> bool:
        if self.source.selects_ports:
            return False  # it would give the same graph again
        model = self.source.lower()
        tidy(model)
        try:
            lift(model)
        except ShapeError:
            return False
        return True


def _carry_constraints(
    constraints: Constraints, before: Mapping[str, list[tuple[str, int]]], model: ir.Model
) -> None:
    """Restate conditions for the model's inputs. `before` says which axes their names stood for."""
    shapes = {value.name: value.shape or () for value in model.graph.inputs}
    now: dict[str, int | str] = {name: name for name in size_axes(model) if name in before}
    for name, axes in before.items():
        found = [shapes[port][axis] for port, axis in axes if axis < len(shapes.get(port, ()))]
        if found:
            now[name] = found[0] if isinstance(found[0], int) else str(found[0])
    constraints.substituted(now).attach(model)


def reading(options: SourceOptions, training: bool = False) -> Reading:
    """The options as a front end takes them."""
    objects = options.custom_objects
    if isinstance(objects, Path):
        defined = vars(user_code.import_file(objects))
        objects = {name: item for name, item in defined.items() if callable(item)}
    names = (item.name for item in fields(Reading) if item.name != "training")
    given = {name: getattr(options, name) for name in names if hasattr(options, name)}
    return replace(Reading(**given), custom_objects=objects, training=training)
