"""Open a report in headless Chromium, run a script on it, and return what that script found."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")


def visit(report, folder, script):
    """`script` is the body of a JavaScript function of `page`, the report's document."""
    shutil.copy(report, folder / "report.html")
    load = f"document.body.textContent = JSON.stringify(((page) => {{{script}}})(this.contentDocument))"
    (folder / "visit.html").write_text(
        f'<iframe src="report.html" width="1100" height="4000" onload="{html.escape(load)}"></iframe>'
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = ["chromium", *flags.split(), f"--user-data-dir={folder}/profile", f"file://{folder}/visit.html"]
    page = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", page, re.DOTALL)[1]))
