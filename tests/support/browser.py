"""Inspects an HTML page in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

# The report's content security policy forbids scripts, so an enclosing page measures it.
FRAME = """<iframe src="%s" width="%d" height="800" style="color-scheme: %s" onload="
  const page = contentDocument;
  document.body.textContent = JSON.stringify({
    title: page.title,
    text: page.body.innerText,
    imageWidths: [...page.images].map(image => image.naturalWidth),
    narrowImages: [...page.images].filter(image => image.currentSrc != image.src).length,
    wrappedNumbers: [...page.querySelectorAll('#ranking .number')].filter(cell => {
      const text = page.createRange();
      text.selectNodeContents(cell);
      return text.getClientRects().length > 1;
    }).length,
    scrollingTables: [...page.querySelectorAll('.scroll')]
      .filter(box => box.scrollWidth > box.clientWidth).length,
    background: getComputedStyle(page.body).backgroundColor,
    requests: contentWindow.performance.getEntriesByType('resource').map(entry => entry.name),
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  })"></iframe>"""
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
)


def parse_table_cells(page):
    """Return the text of the cells in each row of the first table in the HTML string `page`."""
    rows = page.partition("</table>")[0].split("<tr>")[1:]
    return [re.findall("<t[dh][^>]*>(.*?)</t[dh]>", row) for row in rows]


def measure_page(page, width=1100, theme="light"):
    """Render the file `page`, and return the measurements of `FRAME`. Skip without Chromium."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the path")
    (frame := page.with_name("frame.html")).write_text(FRAME % (page.name, width, theme))
    flags = [*FLAGS.split(), f"--user-data-dir={page.with_name('profile')}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(
        [chromium, *flags, frame.as_uri()], capture_output=True, text=True, timeout=90
    )
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom.stdout, re.S)[1]))
