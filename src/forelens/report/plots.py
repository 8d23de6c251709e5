"""The two shapes that every chart takes, bars and lines, and their export as SVG and PNG.

Both read a table with `series`, `value`, `low`, `high` and `note` (a mark's figures in words), and
draw a `floor` column if there is one. Users' text is only ever data or a title, never part of an
expression.
"""

import json
import pickle
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from textwrap import fill, wrap
from typing import Any, NamedTuple

import pandas as pd
from markupsafe import Markup

from forelens.console import notify, printable
from forelens.report.content import Palette
from forelens.store.tables import replacing, write_text
from forelens.wording import MISSING, distinct_short_names, figure, with_interval

Spec = dict[str, Any]

# figures.css swaps these three for the page's own.
INK, MUTED, RULE = "#1f2328", "#5f6670", "#e3e1dc"
# At the width of a paper's column, 11 px text prints at about 7 pt.
WIDTH = 360
_SHAPES = ("circle", "square", "triangle-up", "diamond", "cross", "triangle-down", "triangle-right")
_LINES = "split(datum.label, '\\n')"
# Longer names lose their middles.
LONGEST_SERIES, LONGEST_GROUP = 24, 60
# Up to this many points along a line, each gets a whisker, where bands would hide one another.
MOST_WHISKERS = 12
# The renderer aborts the whole process on these.
_NOT_XML = {0xFFFE: "\\ufffe", 0xFFFF: "\\uffff"}
_UNDRAWN = Markup('<p class="aside">This chart could not be drawn.</p>')
_TEXT = {"labelFontSize": 11, "labelColor": MUTED, "titleColor": MUTED, "titleFontWeight": 400}
_STYLE = {
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "view": {"stroke": None},
    "title": {"anchor": "start", "fontSize": 13, "color": INK, "subtitleColor": MUTED, "offset": 8},
    "axis": _TEXT | {"gridColor": RULE, "domain": False, "ticks": False, "labelPadding": 6},
    "legend": _TEXT | {"orient": "bottom", "title": None, "offset": 8, "symbolSize": 60},
    "area": {"opacity": 0.14},
    "rule": {"color": INK},
    "tick": {"color": INK, "thickness": 2.5, "opacity": 1},
    "point": {"opacity": 1},
}


@dataclass(frozen=True)
class Chart:
    """A Vega-Lite specification, with its name."""

    name: str
    """Its files' name, without a suffix."""
    spec: Spec | None
    """None if there is no figure to draw."""
    figures: pd.DataFrame | None = None
    """What it shows, as text."""


class Drawn(NamedTuple):
    """A chart, ready for a page."""

    svg: Markup
    figures: pd.DataFrame | None


@dataclass(frozen=True)
class Axis:
    """The axis that values are read on."""

    title: str = ""
    share: bool = False
    """It runs from 0 to 1, whatever the values."""

    def encoding(self) -> Spec:
        scale = {"domain": [0, 1]} if self.share else {}
        axis = {"title": self.title, "tickCount": 5, "labelFlush": False, "labelSeparation": 4}
        return _quantity("value") | {"scale": scale, "axis": axis}


def noted(rows: pd.DataFrame, *, signed: bool = True) -> pd.DataFrame:
    notes = [with_interval(r.value, r.low, r.high, signed=signed) for r in rows.itertuples()]
    return rows.assign(note=notes)


def bars(
    name: str, rows: pd.DataFrame, palette: Palette, title: str, about: str, axis: Axis
) -> Chart:
    """One bar a row, named by its series or, if there is a `group` column, gathered by that."""
    if rows["value"].isna().all():
        return Chart(name, None)
    grouped = "group" in rows
    figures = _figures(rows, "group" if grouped else None, palette)
    rows, palette = _labelled_rows(rows, "group" if grouped else None, palette)
    colour = _colour(rows, palette)
    series = colour["scale"]["domain"]
    labels = [_label(group) for group in rows["group"].unique()] if grouped else series
    y = {
        "field": "group" if grouped else "series",
        "scale": {"domain": labels, "paddingInner": 0.25, "paddingOuter": 0.15},
        "axis": {"title": None, "labelColor": INK, "labelLimit": 170, "labelExpr": _LINES},
    }
    place = {"y": y}
    if grouped:
        place["yOffset"] = {"field": "series", "scale": {"domain": series, "paddingInner": 0.12}}
    if not grouped or series == [_label("none")]:  # A legend would add nothing.
        colour["legend"] = None
    x = axis.encoding() | {"stack": None}
    # A missing value is spelled out, or it would look like 0.
    rows = rows.assign(shown=list(map(figure, rows["value"])))
    beside = {
        "type": "text",
        "x": "width",
        "dx": 38,
        "align": "right",
        "fontSize": 10,
        "color": INK,
    }
    layers = [
        _labelled({"type": "bar"}, **place, x=x, color=colour),
        _layer({"type": "rule"}, **place, x=_quantity("low"), x2={"field": "high"}),
        _layer({"type": "tick"}, **place, x=_quantity("floor")) if "floor" in rows else _zero("x"),
        _layer(beside, **place, text={"field": "shown"}),
    ]
    lines_of_label = max(label.count("\n") + 1 for label in labels)
    height = len(labels) * max(26, 13 * lines_of_label, 14 * len(series) + 8 if grouped else 0)
    spec = _spec(rows, "group" if grouped else None, layers, title, about, height)
    return Chart(name, spec, figures)


def lines(
    name: str, rows: pd.DataFrame, palette: Palette, title: str, about: str, axis: Axis, along: str
) -> Chart:
    """One line a series, along the column named. A `ringed` column singles points out."""
    if rows["value"].isna().all():
        return Chart(name, None)
    figures = _figures(rows, along, palette)
    rows, palette = _labelled_rows(rows, along, palette)
    x, y = _along(rows[along]), axis.encoding()
    colour = _colour(rows, palette)
    shape_of = dict(zip(map(_label, palette), cycle(_SHAPES)))
    series = colour["scale"]["domain"]
    shape = colour | {"scale": {"domain": series, "range": [shape_of[name] for name in series]}}
    few = rows[along].nunique() <= MOST_WHISKERS
    order = rows["series"].map([name for name in palette if _label(name) in series].index)
    rows = rows.assign(nudge=3 * few * (order - order.max() / 2))
    apart = {"xOffset": {"expr": "datum.nudge"}}
    interval = {"type": "rule", "strokeWidth": 1.2} | apart if few else {"type": "area"}
    dashes = {"type": "line", "strokeDash": [4, 3], "strokeWidth": 1.2}
    point = {"type": "point", "filled": True, "size": 34 if few else 22} | apart
    layers = [
        _layer(interval, x=x, y=_quantity("low"), y2={"field": "high"}, color=colour),
        _layer(dashes, x=x, y=_quantity("floor"), color=colour) if "floor" in rows else _zero("y"),
        _layer({"type": "line", "strokeWidth": 1.8} | apart, x=x, y=y, color=colour),
        _labelled(point, x=x, y=y, color=colour, shape=shape),
    ]
    if "ringed" in rows:
        ring = {"type": "point", "size": 150, "color": INK, "strokeWidth": 1.2} | apart
        layers.insert(-1, _layer(ring, x=x, y=y) | {"transform": [{"filter": "datum.ringed"}]})
    # Lenses come first in the palette, and are drawn last, over the baselines.
    rows = rows.sort_values("series", key=lambda names: -names.map(list(palette).index))
    return Chart(name, _spec(rows, along, layers, title, about, height=170), figures)


def _figures(rows: pd.DataFrame, key: str | None, palette: Palette) -> pd.DataFrame:
    names = [name for name in palette if name in set(rows["series"])]
    if key is None:
        return pd.DataFrame({"": names, "figure": rows.set_index("series")["note"][names].values})
    cells = rows.pivot_table("note", key, "series", "first", sort=False).reindex(columns=names)
    cells = cells.rename(index=lambda at: at if isinstance(at, str) else f"{at:g}").fillna(MISSING)
    return cells.reset_index(names="" if key == "group" else _title(key), allow_duplicates=True)


def _labelled_rows(
    rows: pd.DataFrame, key: str | None, palette: Palette
) -> tuple[pd.DataFrame, Palette]:
    """With names short enough to draw, and each mark's note saying in full what it stands for."""
    where = "" if key is None else ", " if key == "group" else f", {_title(key)} "
    places = rows[key] if key else [""] * len(rows)
    each = zip(rows["series"], places, rows["note"], strict=True)
    short = distinct_short_names(palette, LONGEST_SERIES)
    rows = rows.assign(
        note=[f"{series}{where}{place}: {note}" for series, place, note in each],
        series=rows["series"].map(short),
    )
    if key == "group":
        groups = distinct_short_names(rows["group"], LONGEST_GROUP)
        rows = rows.assign(group=[fill(printable(groups[group]), 22) for group in rows["group"]])
    return rows, {short[name]: colour for name, colour in palette.items()}


def _spec(
    rows: pd.DataFrame, key: str | None, layers: list[Spec], title: str, about: str, height: int
) -> Spec:
    columns = ["series", key, "value", "floor", "low", "high", "ringed", "nudge", "shown", "note"]
    values = rows.filter(columns).to_dict("records")
    return {
        "title": {"text": wrap(_label(title), 50), "subtitle": wrap(_label(about), 60)},
        "data": {"values": [{name: _plain(cell) for name, cell in row.items()} for row in values]},
        "layer": layers,
        "width": WIDTH,
        "height": height,
        "autosize": {"type": "fit-x", "contains": "padding"},
        "padding": {"left": 2, "top": 2, "right": 6, "bottom": 2},
        "config": _STYLE,
    }


def _title(column: object) -> str:
    return str(column).replace("_", " ")


def _along(column: pd.Series) -> Spec:
    axis = {"grid": False, "labelAngle": 0, "title": _title(column.name)}
    x: Spec = {"field": column.name, "axis": axis}
    stops = column.dropna().unique().tolist()
    if not pd.api.types.is_numeric_dtype(column):
        return x | {"type": "ordinal", "scale": {"domain": [*map(_label, stops)], "padding": 0.2}}
    if len(stops) <= 12:
        x["axis"] |= {"values": sorted(stops), "format": "~g", "tickCount": 100}
    scale = {"type": "log" if column.name == "horizon" else "linear", "nice": False, "padding": 12}
    return x | {"type": "quantitative", "scale": scale}


def _colour(rows: pd.DataFrame, palette: Palette) -> Spec:
    present = [name for name in palette if name in set(rows["series"])]
    scale = {"domain": [*map(_label, present)], "range": [palette[name] for name in present]}
    # A legend's line holds about 60 characters, and each symbol takes the room of three.
    widths = [len(name) + 3 for name in scale["domain"]]
    columns = len(widths) if sum(widths) <= 60 else max(1, 56 // max(widths))
    return {
        "field": "series",
        "scale": scale,
        "legend": {"columns": columns, "symbolOpacity": 1, "labelLimit": 200},
    }


def _layer(mark: Spec, **encoding: Spec) -> Spec:
    return {"mark": {"aria": False} | mark, "encoding": encoding}


def _labelled(mark: Spec, **encoding: Spec) -> Spec:
    """A layer whose marks give their figures to pointers and screen readers."""
    return _layer(mark | {"aria": True}, description={"field": "note"}, **encoding)


def _zero(channel: str) -> Spec:
    line = _layer({"type": "rule", "color": MUTED}, **{channel: {"datum": 0}})
    return line | {"data": {"values": [{}]}}


def _quantity(field: str) -> Spec:
    return {"field": field, "type": "quantitative"}


def _label(text: str) -> str:
    # Vega takes a name like "constructor" for its own. It trims the space when it draws.
    return f"{printable(text).translate(_NOT_XML)} "


def _plain(cell: Any) -> Any:
    if isinstance(cell, str):
        return _label(cell)
    return None if pd.isna(cell) else cell


def export_charts(charts: Iterable[Chart], out: Path) -> dict[str, Drawn]:
    """Save under `out`/charts those that have something to show, and return them by name."""
    wanted = [chart for chart in charts if chart.spec]
    images, drawn = _rendered([chart.spec for chart in wanted]), {}
    for number, chart in enumerate(wanted):
        files = out / "charts" / f"{chart.name}.svg", out / "charts" / f"{chart.name}.png"
        if not images:
            drawn[chart.name] = Drawn(_UNDRAWN, chart.figures)
            for stale in files:
                stale.unlink(missing_ok=True)
            continue
        svg, png = images[number]
        write_text(files[0], svg)
        with replacing(files[1]) as partial:
            partial.write_bytes(png)
        drawn[chart.name] = Drawn(Markup(svg), chart.figures)
    return drawn


def _rendered(specs: list[Spec | None]) -> list[tuple[str, bytes]]:
    """Each chart's SVG and PNG, or none if the renderer fails."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("chart_renderer.py"))]
    done = subprocess.run(command, input=json.dumps(specs).encode(), capture_output=True)
    if done.returncode == 0:
        return pickle.loads(done.stdout)
    said = done.stderr.decode(errors="replace").splitlines()
    reason = next((line.strip("# ") for line in said if "rror" in line or "atal" in line), "")
    notify(
        f"The charts could not be drawn ({reason or str(done.returncode):.120}), so the page has "
        "none. If `ulimit -v` is set, run `forelens report` where it is not."
    )
    return []
