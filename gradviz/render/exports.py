"""The forms in which a trace leaves gradviz, by the ending of their files."""

from gradviz.render.dot import render_dot, render_svg
from gradviz.render.html import render_page

EXPORTS = {"html": render_page, "dot": render_dot, "svg": render_svg}
