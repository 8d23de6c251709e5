// A tracked word's rank by layer and position.
const MOST_COLUMNS = 260;
const RANK_BANDS = [
  [1, "#fde725"],
  [10, "#7ad151"],
  [100, "#22a884"],
  [1000, "#2a788e"],
  [10000, "#414487"],
  [Infinity, "#2d1050"],
];

function drawRankMaps(box, thought, show) {
  const maps = thought.rankMaps.map((map) => rankMap(map, thought, show));
  box.replaceChildren(...maps, ...(maps.length ? [rankKey()] : []));
}

function moveRankCursors(box, thought, at) {
  box.querySelectorAll(".rank-map").forEach((figure, number) => {
    const { ranks, layers } = thought.rankMaps[number];
    const column = ranks.map((row) => row[at]);
    const best = Math.min(...column);
    const layer = layers[column.indexOf(best)];
    place(figure.querySelector(".cursor"), thought, at);
    figure.querySelector("small").textContent =
      `best here: rank ${best.toLocaleString("en")}, layer ${layer}`;
  });
}

function rankMap({ word, lens, layers, ranks, written }, thought, show) {
  const { positions, start } = thought;
  const canvas = paint(ranks);
  const marks = written.map((at) => place(element("i", "occurrence"), thought, at));
  const plot = element("div", "plot", canvas, element("i", "cursor"), ...marks);
  const point = ({ offsetX }) => show(Math.floor((offsetX / canvas.clientWidth) * positions.length));
  canvas.addEventListener("pointermove", point);
  canvas.addEventListener("pointerdown", point);
  return element(
    "div",
    "rank-map",
    element("h4", "", "“", element("bdi", "", word), `” through ${lens} `, element("small", "aside")),
    scale("layers", `layer ${layers[0]}`, layers.at(-1)),
    plot,
    scale("positions", `position ${start + positions[0]}`, start + positions.at(-1)),
  );
}

// Where positions must share a column, it shows their best rank, so that no peak is lost.
function paint(ranks) {
  const width = Math.min(ranks[0].length, MOST_COLUMNS);
  const canvas = Object.assign(element("canvas"), { width, height: ranks.length });
  const pen = canvas.getContext("2d");
  ranks.forEach((row, y) => {
    const edge = (x) => Math.floor((x * row.length) / width);
    for (let x = 0; x < width; x++) {
      const best = Math.min(...row.slice(edge(x), edge(x + 1)));
      pen.fillStyle = RANK_BANDS.find(([worst]) => best <= worst)[1];
      pen.fillRect(x, y, 1, 1);
    }
  });
  return canvas;
}

function place(mark, thought, at) {
  mark.style.left = `${(100 * (at + 0.5)) / thought.positions.length}%`;
  return mark;
}

function scale(name, ...ends) {
  return element("div", `scale ${name}`, ...ends.map((end) => element("span", "", end)));
}

function rankKey() {
  const entries = RANK_BANDS.map(([worst, colour]) => {
    const patch = element("span", "swatch");
    patch.style.setProperty("--colour", colour);
    const label = worst === Infinity ? "lower" : `top ${worst.toLocaleString("en")}`;
    return element("span", "", patch, label);
  });
  return element("p", "rank-key", ...entries, element("span", "", "▾ the word is written"));
}
