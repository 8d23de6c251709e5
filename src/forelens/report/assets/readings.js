// What each lens reads at one position: in full at one layer, and in brief at every layer.
const WORDS_PER_CELL = 2;

// These stay while the position moves, so that a layer's menu keeps the keyboard's focus.
function drawReadouts(box, thought) {
  const readouts = thought.focus.map((usual) => {
    const { lens } = thought.readouts[usual];
    const own = element("small", "", "the model’s own next-token ranking");
    const title = element("h4", "", swatch(lens), `${lens} `, lens === "output" ? own : menu(thought, lens));
    return element("div", "readout", title, element("div", "words"));
  });
  box.replaceChildren(...readouts);
}

function menu(thought, lens) {
  const options = thought.readouts.flatMap((each, readout) =>
    each.lens === lens ? [new Option(`layer ${each.layer}`, readout)] : [],
  );
  return Object.assign(element("select", "", ...options), { ariaLabel: `Layer of ${lens}` });
}

function drawReadings(panel, thought, at) {
  const index = thought.positions[at];
  const token = element("span", "word current", visible(thought.texts[index]));
  panel.querySelector(".where").replaceChildren(`Position ${thought.start + index}, after `, token);
  panel.querySelectorAll(".readout").forEach((box, number) => {
    const readout = thought.shown[number];
    for (const layers of box.querySelectorAll("select")) layers.value = readout;
    box.lastChild.replaceWith(words(thought.read(at, readout), index));
  });
  panel.querySelector(".by-layer").replaceChildren(layerTable(thought, at));
}

function layerTable(thought, at) {
  const readouts = thought.readouts.filter(({ lens }) => lens !== "output");
  const lenses = [...new Set(readouts.map(({ lens }) => lens))];
  const layers = [...new Set(readouts.map(({ layer }) => layer))].sort((a, b) => b - a);
  const heads = lenses.map((lens) => element("th", "", swatch(lens), lens));
  const rows = layers.map((layer) => {
    const cells = lenses.map((lens) => {
      const readout = readouts.findIndex((other) => other.lens === lens && other.layer === layer);
      return readout < 0 ? element("td") : briefReadout(thought, at, readout);
    });
    return element("tr", "", element("th", "", layer), ...cells);
  });
  const head = element("thead", "", element("tr", "", element("th", "", "layer"), ...heads));
  const table = element("table", "", head, element("tbody", "", ...rows));
  table.style.minWidth = `${3 + 7.5 * lenses.length}rem`;
  return table;
}

function briefReadout(thought, at, readout) {
  const read = thought.read(at, readout).filter((t, rank) => rank < WORDS_PER_CELL || t.foreseen);
  const shown = thought.shown.includes(readout) ? "shown" : "";
  const cell = element("td", shown, words(read, thought.positions[at]));
  cell.dataset.readout = readout;
  return coloured(cell, thought.readouts[readout].lens);
}

function words(read, position) {
  const chips = read.map(({ label, written, foreseen }) => {
    const light = foreseen ? "foreseen" : written === undefined ? "" : "written";
    const lag = light ? [element("small", "", `+${written - position}`)] : [];
    return element("span", `word ${light}`, element("bdi", "", visible(label)), ...lag);
  });
  return element("div", "words", ...chips);
}

function swatch(lens) {
  return coloured(element("span", "swatch"), lens);
}

function visible(label) {
  const spelled = label.replaceAll("\n", "↵").replaceAll("\t", "⇥");
  return spelled.trim() || "␣".repeat(spelled.length) || "part of a character";
}
