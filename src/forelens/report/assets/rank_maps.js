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

// `reader` has `point`, `pick` and `step`, which move the position as they do in the text.
function drawRankMaps(box, thought, reader) {
  const maps = thought.rankMaps.map((map) => rankMap(map, thought, reader));
  box.replaceChildren(...maps, ...(maps.length ? [rankKey()] : []));
}

// A map tells of the row that was pointed at in it, or else of the layer with the best rank.
function moveRankCursors(box, thought, at) {
  box.querySelectorAll(".rank-map").forEach((figure, number) => {
    const map = thought.rankMaps[number];
    const column = map.ranks.map((row) => row[at]);
    const row = (map.shownRow = map.row ?? column.indexOf(Math.min(...column)));
    const index = thought.positions[at];
    place(figure.querySelector(".cursor"), thought, at);
    const cell = place(figure.querySelector(".cell"), thought, at);
    cell.style.top = `${(100 * (row + 0.5)) / column.length}%`;
    figure.querySelector("output").replaceChildren(
      `Rank ${column[row].toLocaleString("en")} at layer ${map.layers[row]}, `,
      `position ${thought.start + index}, after `,
      element("span", "word current", visible(thought.texts[index])),
    );
  });
}

function rankMap(map, thought, reader) {
  const { title, layers, ranks, written } = map;
  const { positions, start } = thought;
  const canvas = Object.assign(paint(ranks), { tabIndex: 0, ariaLabel: title });
  const marks = written.map((at) => place(element("i", "occurrence"), thought, at));
  const cursors = [element("i", "cursor"), element("i", "cell")];
  const within = (place, count) => Math.max(0, Math.min(count - 1, Math.floor(place)));
  const aim = ({ offsetX, offsetY }) => {
    map.row = within((offsetY / canvas.clientHeight) * layers.length, layers.length);
    return within((offsetX / canvas.clientWidth) * positions.length, positions.length);
  };
  canvas.addEventListener("pointermove", (event) => reader.point(event, () => aim(event)));
  canvas.addEventListener("click", (event) => reader.pick(aim(event)));
  canvas.addEventListener("keydown", (event) => {
    const down = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (down) map.row = within(map.shownRow + down, layers.length);
    reader.step(event, down && 0);
  });
  return element(
    "div",
    "rank-map",
    element("h4", "", title),
    element("output"),
    scale("layers", `layer ${layers[0]}`, layers.at(-1)),
    element("div", "plot", canvas, ...cursors, ...marks),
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
