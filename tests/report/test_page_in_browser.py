"""The HTML page as Chromium lays it out, on a desk and on a phone. The times are made up, except the choice's."""

import html
import json
import re
import shutil
import subprocess

import pytest

from support.choice_samples import fake_run
from support.samples import ROOT, TINY_LLAMA, write_json
from support.serving_support import printed

pytestmark = pytest.mark.slow

KERNELS = [("dense", "plain", None, 10), ("int4", "quick", None, 3), ("int4", "slow", None, 8)]
# The page allows no script, so another one measures it from outside.
PROBE = """<!doctype html><iframe src="page.html" width="1200" height="800"></iframe>
<iframe src="page.html" width="400" height="800"></iframe><pre></pre><script>
onload = () => document.querySelector("pre").textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(
  ({contentDocument: page}) => ({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    conclusions: [...page.querySelectorAll(".conclusion")].map(
      box => [box.innerText, box.getBoundingClientRect().bottom]),
    charts: [...page.querySelectorAll("svg")].map(chart => {
      const shown = chart.checkVisibility(), frame = chart.getBoundingClientRect();
      const cut = [...chart.querySelectorAll("text")].filter(text => {
        const box = text.getBoundingClientRect();
        return box.left < frame.left - 2 || box.right > frame.right + 2 || box.bottom > frame.bottom + 2;
      });
      return {shown, height: frame.height, text: chart.textContent, cut: cut.map(text => text.textContent)};
    }),
  })))
</script>"""


def laid_out(folder):
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("run .ci/install-chromium")
    (folder / "probe.html").write_text(PROBE)
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom"]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder / 'profile'}"]
    command = [browser, *options, "--enable-logging=stderr", (folder / "probe.html").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert "CONSOLE" not in done.stderr  # where it reports a blocked fetch, or a broken drawing
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", done.stdout, re.DOTALL)[1]))


def test_the_page_opens_with_its_conclusions_and_draws_only_the_best_kernels(tmp_path):
    run = fake_run(tmp_path / "run.json", write_json(tmp_path / "tiny.json", TINY_LLAMA), KERNELS)
    printed("report", run, ROOT / "fixtures" / "runs" / "choice1.json", "--html", tmp_path / "page.html")
    for view in laid_out(tmp_path):
        (recommendation, bottom), (conclusion, _) = view["conclusions"]
        assert recommendation.startswith("Serve")
        assert bottom < 800
        assert "int4 with quick is fastest, at 36.0 us a step in linear layers, 3.33x as fast" in conclusion
        assert view["overflow"] <= 0
        shown = [chart for chart in view["charts"] if chart["shown"]]
        assert len(shown) == 4
        assert all(chart["height"] > 50 and not chart["cut"] for chart in shown), shown
        assert "\N{MICRO SIGN}s" in shown[1]["text"]
        assert {chart["shown"] for chart in view["charts"] if "int4: slow" in chart["text"]} == {False}
