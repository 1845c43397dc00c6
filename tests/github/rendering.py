"""A comment as GitHub's own Markdown parser renders it."""

from html.parser import HTMLParser

import cmarkgfm
from cmarkgfm.cmark import Options

_STATES = {"✅": "success", "❌": "failure", "⏳": "pending", "✋": "approval", "⚠": "no_answer"}


class Rendered(HTMLParser):
    """Raw HTML is let through, so that any which a report leaks shows among the `tags`."""

    def __init__(self, markdown):
        super().__init__()
        self.html = cmarkgfm.github_flavored_markdown_to_html(markdown, options=Options.CMARK_OPT_UNSAFE)
        self.tables, self.tags, self.links, self.code = [], [], [], []
        self.text = self.prose = ""  # the prose is what lies outside code, where GitHub links and notifies
        self._open = set()
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self._open.add(tag)
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")
        elif tag == "a":
            self.links.append(dict(attributes)["href"])

    def handle_endtag(self, tag):
        self._open.discard(tag)

    def handle_data(self, data):
        self.text += data
        if "code" in self._open:
            self.code.append(data)
        else:
            self.prose += data
        if self._open & {"td", "th"}:
            self.tables[-1][-1][-1] += data

    @property
    def verdict(self):
        return self.text.strip().partition("\n")[0]

    @property
    def state(self):
        """The check's state, as the verdict's icon shows it."""
        return _STATES[self.verdict[0]]
