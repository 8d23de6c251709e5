// The thought's text, with its read positions marked and the chosen one's future lit up.
const LIGHTS = ["current", "written", "foreseen"];

function drawText(box, thought) {
  box.replaceChildren();
  for (const text of thought.texts) {
    // A word's leading space stays outside its span, so that marks hug the word.
    const space = /^ \S/.test(text) ? " " : "";
    box.append(space, element("span", "", text.slice(space.length)));
  }
  const tokens = [...box.children];
  thought.positions.forEach((index, at) => {
    const token = tokens[index];
    const stripes = thought.foreseers(at).map((lens) => colourOf.get(lens));
    token.dataset.at = at;
    token.classList.add("read");
    token.classList.toggle("blank", /^\n*$/.test(token.textContent));
    if (!stripes.length) return;
    const stops = stripes.map((colour, n) => `${colour} 0 ${(100 * (n + 1)) / stripes.length}%`);
    token.classList.add("foresaw");
    token.style.setProperty("--stripes", `linear-gradient(to right, ${stops.join()})`);
  });
  box.scrollTop = 0;
}

function lightText(box, thought, at) {
  for (const token of box.querySelectorAll(LIGHTS.map((light) => `.${light}`).join())) {
    token.classList.remove(...LIGHTS);
  }
  const position = thought.positions[at];
  const read = thought.shown.flatMap((readout) => thought.read(at, readout));
  box.children[position].classList.add("current");
  for (let lag = 1; lag <= lastLag && position + lag < thought.texts.length; lag++) {
    const { classList } = box.children[position + lag];
    const match = read.find(({ word }) => word === thought.textWords[position + lag]);
    if (match) classList.add(match.foreseen ? "foreseen" : "written");
  }
}
