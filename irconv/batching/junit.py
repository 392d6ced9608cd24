"""A summary as JUnit XML, which CI systems show as one test for each build."""

from __future__ import annotations

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from irconv.batching.summary import BuildResult
from irconv.core.errors import SetupError

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def document(builds: Sequence[BuildResult], name: str) -> str:
    """The text of the XML file."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=name, tests=str(len(builds)))
    for build in builds:
        title = f"{build.source} to {build.target} in {build.output}"
        case = ElementTree.SubElement(
            suite, "testcase", classname=name, name=title, time=str(build.seconds or 0)
        )
        if build.status == "pending":  # as a skipped test, it would let a stopped batch look green
            ElementTree.SubElement(case, "error", message="The batch stopped first.")
        elif build.status == "failed":
            tag = "failure" if (build.exit_code or 0) < SetupError.exit_code else "error"
            headline = build.message.partition("\n")[0]
            why = ElementTree.SubElement(
                case, tag, message=headline, type=f"exit {build.exit_code}"
            )
            why.text = build.message
    for tag in ("failure", "error"):
        suite.set(f"{tag}s", str(len(suite.findall(f"testcase/{tag}"))))
    suite.set("time", f"{sum(build.seconds or 0 for build in builds):.2f}")
    ElementTree.indent(root)
    text = '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode")
    return _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], text) + "\n"
