// What each lens reads at one position: in full at one layer, and in brief at every layer.
const WORDS_PER_CELL = 2;

function drawReadings(panel, thought, at) {
  const index = thought.positions[at];
  const token = element("span", "word current", visible(thought.texts[index]));
  panel.querySelector(".where").replaceChildren(`Position ${thought.start + index}, after `, token);
  panel.querySelector(".readouts").replaceChildren(
    ...thought.shown.map((readout) => fullReadout(thought, at, readout)),
  );
  const box = panel.querySelector(".by-layer");
  box.replaceChildren(layerTable(thought, at));
}

function fullReadout(thought, at, readout) {
  const { lens, layer } = thought.readouts[readout];
  const where = lens === "output" ? "the model’s own next-token ranking" : `layer ${layer}`;
  const title = element("h4", "", swatch(lens), `${lens} `, element("small", "", where));
  return element("div", "readout", title, words(thought.read(at, readout), thought.positions[at]));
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
    const chip = element("span", `word ${light}`, visible(label));
    if (light) chip.title = `Written at +${written - position}`;
    return chip;
  });
  return element("div", "words", ...chips);
}

function swatch(lens) {
  return coloured(element("span", "swatch"), lens);
}

function visible(label) {
  const spelled = label.replaceAll("\n", "↵").replaceAll("\t", "⇥");
  return spelled.trim() || "␣".repeat(spelled.length) || "·";
}
