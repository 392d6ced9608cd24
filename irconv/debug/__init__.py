"""Shows where and why two models differ: graph diffs, dumps, source maps and the HTML page."""
