"""Writes operators.md from what `irconv.list_ops` says. Run it with `make docs`."""

from pathlib import Path

import irconv

PAGE = Path(__file__).with_name("operators.md")
INTRODUCTION = """\
# Operators

How each target takes each operator. `make docs` generates this page from the compiler's own
tables; `irconv ops` prints the same.

| status | meaning |
| --- | --- |
| native | The target has a layer or a function for it. Unusual forms are rewritten first. |
| decomposed | It is rewritten into other operators. |
| missing | It is refused with exit code 4, unless its inputs are constant and it folds away. |

The last column lists the forms that are refused. A few refusals cannot be read from the tables,
so a build has the last word. They also end in exit code 4:

- a tensor whose rank or dtype is not known at build time, on any target but `onnx`;
- a dtype that the target lacks, such as strings;
- a rewrite that needs an operator or a form that the target lacks.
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
