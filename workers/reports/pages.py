"""The `reports` pool's tasks. Only its image needs the libraries in requirements.txt."""

import os

from jinja2 import Template

from dagdispatch import context

PAGE = Template(
    """<!doctype html>
<title>{{ title }}</title>
<dl>{% for task, given in inputs.items() %}
  <dt>{{ task }}<dd>{{ given.result }}{% endfor %}
</dl>
<footer>{{ footer }}</footer>
""",
    autoescape=True,
)


def render(title: str) -> str:
    """Write the dependencies' results to a page in the run's folder, and return its path."""
    page = context().run_dir / "report.html"
    footer = os.environ.get("REPORT_FOOTER", "")
    page.write_text(PAGE.render(title=title, inputs=context().inputs, footer=footer), "utf-8")
    return str(page)
