"""Turns the literals that differ between a template's routines into named arguments."""

from __future__ import annotations

import ast
import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from irconv.backends.printer.nesting import Routine
from irconv.backends.printer.patterns import ArgumentNames, Hole
from irconv.backends.printer.variants import Slot, Template

SETTING = "_s"  # the prefix of a setting's placeholder, until the setting is named
_RELATED = {"padding": "dilation"}
_SIZES = ("channels", "features", "filters", "groups", "size", "units", "width", "dim")
_BOTH_SIZES = {"in_channels": "channels", "in_features": "dim"}
_RESULT_SIZES = ("out_channels", "out_features", "filters", "units")
_SHORTCUTS = ("shortcut", "downsample", "proj", "skip")


@dataclass(eq=False)
class Setting:
    """A hyperparameter of a generated class or function, with its value in each routine."""

    name: str
    values: dict[Routine, str]
    default: str | None = None
    holes: list[tuple[Hole, str]] = field(default_factory=list)  # each with a formula of `{}`
    slots: list[Slot] = field(default_factory=list)  # the optional statements that it enables
    formula: tuple[Setting, str] | None = None  # set if it is computed from another setting

    @property
    def is_positional(self) -> bool:
        """Whether callers pass it by position, as they do required integers."""
        return self.default is None and all(text.isdigit() for text in self.values.values())

    @property
    def annotation(self) -> str:
        """The type of its values, such as `int | None`."""
        kinds = (type(ast.literal_eval(text)).__name__ for text in set(self.values.values()))
        names = {name.replace("NoneType", "None") for name in kinds}
        return " | ".join(sorted(names, key=lambda name: (name == "None", name)))


def find(template: Template, known: ArgumentNames) -> list[Setting]:
    """The settings of a template. Required ones come first, and each group is in order of use."""
    varying: list[tuple[Hole, str, dict[Routine, Hole]]] = []
    for slot in template.slots:
        for index, hole in enumerate(slot.pattern.holes):
            holes = {
                routine: pattern.holes[index] for routine, (_, pattern) in slot.patterns.items()
            }
            if len({(item.text, item.is_default) for item in holes.values()}) > 1:
                varying.append((hole, hole.name(known), holes))

    settings: list[Setting] = []
    owners: dict[int, tuple[Setting, str]] = {}
    for index in sorted(range(len(varying)), key=lambda i: _priority(*varying[i][1:])):
        hole, name, holes = varying[index]
        values = {routine: item.text for routine, item in holes.items()}
        ways = ((s, code) for s in settings if (code := _derived(s, name, values)))
        if (owner := next(ways, None)) is None:
            default = next((item.text for item in holes.values() if item.is_default), None)
            owner = Setting(name, values, default), "{}"
            settings.append(owner[0])
        owner[0].holes.append((hole, owner[1]))
        owners[index] = owner
    in_order = [(varying[index][1], *owners[index]) for index in sorted(owners)]
    settings = list(dict.fromkeys(setting for _, setting, _ in in_order))
    _name_sizes(in_order)
    for setting in settings:
        if len(setting.values) < len(template.routines) or setting.default is not None:
            texts = filter(None, [setting.default, *setting.values.values()])
            setting.default = collections.Counter(texts).most_common(1)[0][0]
    given = sorted([*settings, *_flags(template)], key=_place)
    return [*given, *(named for setting in settings for named in _named_formulas(setting))]


def _place(setting: Setting) -> tuple[bool, ...]:
    is_window = setting.name in ("kernel_size", "pool")
    return setting.default is not None, not setting.is_positional, is_window


def _named_formulas(setting: Setting) -> Iterator[Setting]:
    """Give a variable to each formula that occurs more than three times."""
    for code, count in collections.Counter(code for _, code in setting.holes).items():
        if code != "{}" and count > 3:
            holes = [(hole, "{}") for hole, own in setting.holes if own == code]
            setting.holes = [item for item in setting.holes if item[1] != code]
            name = "parts" if "//" in code else "hidden"
            yield Setting(name, {}, holes=holes, formula=(setting, code))


def _priority(name: str, holes: dict[Routine, Hole]) -> tuple[int, bool, int]:
    """A sort key that puts first what others may derive from: widely used and small values."""
    first = next(iter(holes.values())).text
    return -len(holes), name in (*_RELATED, "size"), int(first) if first.isdigit() else 0


def _derived(setting: Setting, name: str, values: dict[Routine, str]) -> str | None:
    """A simple formula that computes `values` from the setting, such as `4 * {}`, or None."""
    if not values.keys() <= setting.values.keys():
        return None
    pairs = {(setting.values[routine], text) for routine, text in values.items()}
    are_sizes = all(
        word.endswith(_SIZES) and not word.startswith("kernel") for word in (setting.name, name)
    )
    is_related = are_sizes or setting.name in (name, _RELATED.get(name))
    if is_related and all(own == text for own, text in pairs):
        return "{}"
    if not all(own.isdigit() and text.isdigit() and own != "0" for own, text in pairs):
        return None
    numbers = [(int(own), int(text)) for own, text in pairs]
    if (setting.name, name) == ("kernel_size", "padding"):
        return "{} // 2" if all(own // 2 == number for own, number in numbers) else None
    ratios = {Fraction(number, own) for own, number in numbers}
    if not are_sizes or len(ratios) > 1:
        return None
    factor, divisor = ratios.pop().as_integer_ratio()
    if divisor == 1:
        return f"{factor} * {{}}" if factor > 1 else None
    return f"{{}} // {divisor}" if factor == 1 else None


def _name_sizes(uses: Sequence[tuple[str, Setting, str]]) -> None:
    """Name each size after its first use. An inner layer's output size is called `width`."""
    for name, setting, code in reversed(uses):
        is_size = name != "size" and name.endswith(_SIZES)
        if code == "{}" and is_size and setting.name != "kernel_size":
            setting.name = name
    results = [(setting, code) for name, setting, code in uses if name in _RESULT_SIZES]
    are_many = len({setting for setting, _ in results}) > 3
    for setting, _ in results:
        if setting.name in _RESULT_SIZES and (are_many or (setting, "{}") != results[-1]):
            setting.name = "width"
    for setting, _ in results[-1:]:
        if (setting, "{}") == results[-1]:
            setting.name = _BOTH_SIZES.get(setting.name, setting.name)


def _flags(template: Template) -> list[Setting]:
    flags: dict[frozenset[Routine], Setting] = {}
    for slot in template.slots:
        if slot.bypass is not None:
            values = {routine: str(routine in slot.patterns) for routine in template.routines}
            flag = flags.setdefault(frozenset(slot.patterns), Setting("", values, "False"))
            flag.slots.append(slot)
    return list(flags.values())


def flag_name(slot: Slot, inputs: Sequence[str], member_name: Callable[[str], str | None]) -> str:
    """A name for the flag that enables an optional statement, such as `residual`."""
    code = slot.statement.tree.value  # type: ignore[attr-defined]
    function = ast.unparse(code.func).partition("(")[0] if isinstance(code, ast.Call) else ""
    word = function.rpartition(".")[2].strip("_").lower()
    if word == "add" or (isinstance(code, ast.BinOp) and isinstance(code.op, ast.Add)):
        return "residual"
    if "pad" in word:
        return "pad"
    if member := next(filter(None, map(member_name, slot.names)), None):
        is_aside = slot.names[slot.bypass or 0] in inputs
        return "project" if is_aside and member.startswith(_SHORTCUTS) else f"use_{member}"
    return f"use_{word}" if word.isidentifier() else "scaled"
