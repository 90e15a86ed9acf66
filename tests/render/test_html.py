import json
from html.parser import HTMLParser

import pytest

from gradviz.model.storage import to_json_data
from gradviz.render import bundles
from gradviz.render.html import render_html, render_page
from gradviz.render.text import render_text
from tests.render.samples import MARKUP, overwritten_weight, with_text_everywhere


class Parsed(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.pieces = [], set(), []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.pieces.append((self.tags[-1] if self.tags else None, data))

    @property
    def text(self):
        return "".join(piece for _, piece in self.pieces)


def letters(text):
    return "".join(text.replace("`", "").split())


@pytest.mark.parametrize("data", [overwritten_weight(), with_text_everywhere(MARKUP)])
def test_html_says_exactly_what_the_text_says(data):
    assert letters(Parsed(render_html(data)).text) == letters(render_text(data))


def test_listings_name_a_fixed_width_font():
    markup = render_html(overwritten_weight())
    assert markup.count('<pre style="font-family: monospace;') == markup.count("<pre") == 2


def test_only_markup_that_survives_sanitising_is_used():
    parsed = Parsed(render_html(with_text_everywhere(MARKUP)))
    assert set(parsed.tags) == {"div", "p", "strong", "span", "code", "pre", "br"}
    assert parsed.attributes == {"class", "style"}


def test_the_page_embeds_the_trace_and_the_workbench():
    data = with_text_everywhere(f"<!-- <script> {MARKUP}")
    parsed = Parsed(render_page(data))
    embedded, code = [piece for tag, piece in parsed.pieces if tag == "script" and piece.strip()]
    assert json.loads(embedded) == to_json_data(data)
    assert code == bundles.read(bundles.WORKBENCH)
    assert not parsed.attributes & {"src", "href"}


def test_an_unbuilt_front_end_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(bundles, "FOLDER", tmp_path)
    with pytest.raises(RuntimeError, match=r"not built.*make setup"):
        render_page(overwritten_weight())
