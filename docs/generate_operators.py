"""Writes operators.md from what `irconv.list_ops` says. Run it with `make docs`."""

from pathlib import Path

import irconv

PAGE = Path(__file__).with_name("operators.md")
INTRODUCTION = """\
# Operators

This page shows how each target supports each ONNX operator. `make docs` generates it from the
compiler's own tables, and `irconv ops` prints the same list.

| Status | Meaning |
| --- | --- |
| native | The target has a layer or a function for it. irconv first rewrites any unusual form. |
| decomposed | irconv rewrites it into other operators. |
| missing | irconv refuses it with exit code 4, unless constant folding removes it. |

The last column lists the forms that are refused. A build also refuses these cases, which the table
cannot show:

- a tensor whose rank or dtype is not known at build time, on any target but `onnx`;
- a dtype that the target lacks, such as strings;
- a rewrite that needs an operator or a form that the target lacks.

`irconv inspect MODEL --target TARGET` lists everything that a target would refuse in your model.
"""


def page() -> str:
    operators = irconv.list_ops()
    targets = list(next(iter(operators.values())))
    rows = [["operator", *targets, "refused with"], ["---"] * (len(targets) + 2)]
    for name, support in operators.items():
        refusers: dict[str, list[str]] = {}
        for target, item in support.items():
            for limit in item["limits"]:
                refusers.setdefault(limit, []).append(target)
        limits = "; ".join(f"{limit} ({', '.join(names)})" for limit, names in refusers.items())
        rows.append([name, *(item["status"] for item in support.values()), limits])
    return INTRODUCTION + "\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page())
