"""`--html`: one page that needs no other file and no network."""

from __future__ import annotations

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import markupsafe
import onnx_ir as ir
import pygments
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from irconv.core.errors import SetupError
from irconv.core.files import output_file
from irconv.core.host import privacy
from irconv.core.interfaces.quantising import Quantisation
from irconv.debug import dumps, outline, picture
from irconv.passes.manager import PassRecord
from irconv.verification.result import Comparison, Verification

MOST_DIFF_LINES = 1500  # for each pass
LEAST, GREATEST = -8, 1  # the powers of ten that the plot spans


@dataclass(frozen=True)
class Diff:
    """What one pass changed, as lines of a unified diff."""

    lines: list[str]
    left_out: int


class Page:
    """Gathers what a command learns, and writes it at the end."""

    def __init__(self, path: Path, title: str) -> None:
        self.passes: Sequence[PassRecord] = ()
        self.trace: Sequence[Comparison] = ()
        self.quantisation: Quantisation | None = None
        self.code: str | None = None
        self.edits: Sequence[range] = ()
        self._path, self._title = path, title
        self._outline: outline.Part | None = None
        self._dump: list[str] | None = None
        self._diffs: list[Diff] = []

    def draw(self, model: ir.Model) -> None:
        """Keep an outline of the source's lifted graph, before the passes change it."""
        self._outline = outline.of(model)

    def add_dump(self, model: ir.Model) -> None:
        """Call it before the first pass and after each."""
        before, self._dump = self._dump, dumps.text(model).splitlines()
        if before is not None:
            lines = list(difflib.unified_diff(before, self._dump, n=1, lineterm=""))[2:]
            self._diffs.append(Diff(lines[:MOST_DIFF_LINES], len(lines[MOST_DIFF_LINES:])))

    def write(self, report: Verification) -> None:
        """Render the page, and put it in place in one step."""
        first, views = report.first_divergence, []
        if self._outline is not None:
            compared = {item.name: item for item in self.trace}
            views = picture.views(outline.shown(self._outline, first), compared, first)
        scrub = privacy.Scrubber(privacy.current_secrets())
        templates = jinja2.Environment(
            finalize=lambda item: scrub.prose(item) if type(item) is str else item,  # not Markup
            loader=jinja2.PackageLoader(__package__),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        templates.filters.update(height=_height, ending=_ending)
        text = templates.get_template("page.html").render(
            title=self._title,
            report=report,
            quantisation=self.quantisation,
            trace=self.trace,
            powers=range(LEAST, GREATEST + 1),
            views=views,
            box_size=(picture.WIDTH, picture.HEIGHT),
            passes=self.passes,
            diffs=self._diffs,
            code=self.code and self._highlighted(self.code),
            edited={line for lines in self.edits for line in lines},
        )
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with output_file.draft(self._path) as draft:
                draft.write_text(text, encoding="utf-8", errors="backslashreplace")
                output_file.publish(draft, self._path)
        except OSError as error:
            raise SetupError(f"--html {self._path} cannot be written: {error.strerror}.") from error

    @staticmethod
    def _highlighted(code: str) -> list[markupsafe.Markup]:
        """Pygments escapes the text, and closes its tags on each line."""
        text = pygments.highlight(code, PythonLexer(stripnl=False), HtmlFormatter(nowrap=True))
        return list(map(markupsafe.Markup, text.removesuffix("\n").split("\n")))


def _height(error: float | None) -> float:
    """From 0 at the top of the plot to 1 at its bottom. Where there is no number, at the top."""
    power = GREATEST if error is None else math.log10(max(error, 10.0**LEAST))
    return (GREATEST - min(power, GREATEST)) / (GREATEST - LEAST)


def _ending(text: str, length: int) -> str:
    """Names differ at their ends."""
    return text if len(text) <= length else f"…{text[1 - length :]}"
