// The thought's text, with its read positions marked and the chosen one's future lit up.
const LIGHTS = ["current", "written", "foreseen"];

// For each token, the span that shows it.
let spans = [];

function drawText(box, thought) {
  box.replaceChildren();
  spans = wholeCharacters(thought.texts).map((text) => {
    if (!text) return undefined;
    // A word's leading space stays outside its span, so that marks hug the word.
    const space = /^ \S/.test(text) ? " " : "";
    box.append(space, element("span", "", text.slice(space.length)));
    return box.lastChild;
  });
  // A part of a character is shown by the span that holds the whole of it.
  for (let index = spans.length - 1; index >= 0; index--) {
    spans[index] ??= spans[index + 1] ?? box.appendChild(element("span"));
  }
  thought.positions.forEach((index, at) => {
    const token = spans[index];
    const stripes = thought.foreseers(at).map((lens) => colourOf.get(lens));
    token.dataset.at = at;
    token.classList.add("read");
    token.classList.toggle("blank", /^\n+$/.test(token.textContent));
    if (!stripes.length) return;
    const stops = stripes.map((colour, n) => `${colour} 0 ${(100 * (n + 1)) / stripes.length}%`);
    token.classList.add("foresaw");
    token.style.setProperty("--stripes", `linear-gradient(to right, ${stops.join()})`);
  });
  box.scrollTop = 0;
}

// What a reader sees as one character, such as a flag, goes to the last of its tokens.
function wholeCharacters(texts) {
  const whole = texts.join("");
  const starts = new Set(Array.from(new Intl.Segmenter().segment(whole), ({ index }) => index));
  let [shown, end] = [0, 0];
  return texts.map((text) => {
    end += text.length;
    let cut = end;
    while (cut < whole.length && !starts.has(cut)) cut--;
    return whole.slice(shown, (shown = cut));
  });
}

function lightText(box, thought, at) {
  for (const token of box.querySelectorAll(LIGHTS.map((light) => `.${light}`).join())) {
    token.classList.remove(...LIGHTS);
  }
  const position = thought.positions[at];
  const read = thought.shown.flatMap((readout) => thought.read(at, readout));
  spans[position].classList.add("current");
  for (let lag = 1; lag <= lastLag && position + lag < thought.texts.length; lag++) {
    const matches = read.filter(({ word }) => word === thought.textWords[position + lag]);
    const light = matches.some(({ foreseen }) => foreseen) ? "foreseen" : "written";
    if (matches.length) spans[position + lag].classList.add(light);
  }
}
