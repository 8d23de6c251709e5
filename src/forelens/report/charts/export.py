"""Draw charts, and save them as SVG and PNG."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from markupsafe import Markup

from forelens.report.charts.plots import Chart, Spec
from forelens.runs.files import replacing, write_text

# About 430 dots an inch at the width of a paper's column.
PNG_SCALE = 4


def export_figures(figures: Mapping[str, Sequence[Chart]], out: Path) -> dict[str, list[Markup]]:
    """Save each figure's charts under `out`/charts, and return their SVG for the page."""
    return {
        figure: [_export(chart.name, chart.spec, out / "charts") for chart in charts if chart.spec]
        for figure, charts in figures.items()
    }


def _export(name: str, spec: Spec, folder: Path) -> Markup:
    import vl_convert

    svg = vl_convert.vegalite_to_svg(spec)
    write_text(folder / f"{name}.svg", svg)
    with replacing(folder / f"{name}.png") as partial:
        partial.write_bytes(vl_convert.svg_to_png(svg, scale=PNG_SCALE))
    return Markup(svg)
