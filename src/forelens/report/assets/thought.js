// An unpacked thought. `at` numbers the read positions; `index` numbers the thought's tokens.
const { colours, lastLag, topK } = JSON.parse(
  document.querySelector("#explorer").dataset.settings,
);
const colourOf = new Map(colours);

// The layer that the reader has picked for each lens. It holds from one thought to the next.
const pickedLayers = new Map();

class Thought {
  constructor(unpacked) {
    Object.assign(this, unpacked);
  }

  // The readout of each lens whose words are spelled out.
  get shown() {
    return this.focus.map((usual) => {
      const { lens } = this.readouts[usual];
      const picked = this.readouts.findIndex(
        (other) => other.lens === lens && other.layer === pickedLayers.get(lens),
      );
      return picked < 0 ? usual : picked;
    });
  }

  turnTo(readout) {
    const { lens, layer } = this.readouts[readout];
    pickedLayers.set(lens, layer);
  }

  // The words that follow a position within the window, each with its first index.
  upcoming(at) {
    const upcoming = new Map();
    const position = this.positions[at];
    const end = Math.min(position + lastLag, this.texts.length - 1);
    for (let index = end; index > position; index--) upcoming.set(this.textWords[index], index);
    return upcoming;
  }

  // A readout's top token, and then its other words. `written` is where one comes up, if it does.
  read(at, readout) {
    const upcoming = this.upcoming(at);
    // The model's own output is not a lens, so it foresees nothing.
    const isLens = this.readouts[readout].lens !== "output";
    const first = (at * this.readouts.length + readout) * (topK + 1);
    const [best, ...rest] = this.top.slice(first, first + topK + 1).filter((token) => token >= 0);
    const others = rest.filter((token) => this.labelWords[token] !== this.labelWords[best]);
    return [best, ...others].map((token) => {
      const word = this.labelWords[token];
      const target = this.targets[at].find((index) => this.textWords[index] === word);
      const written = target ?? upcoming.get(word);
      return { label: this.labels[token], word, written, foreseen: isLens && target !== undefined };
    });
  }

  // The lenses that foresee a word at a position.
  foreseers(at) {
    return this.focus
      .filter((readout) => this.read(at, readout).some((token) => token.foreseen))
      .map((readout) => this.readouts[readout].lens);
  }

  firstForesight() {
    return Math.max(0, this.positions.findIndex((_, at) => this.foreseers(at).length));
  }
}

// All text reaches the page through here, as text and never as markup.
function element(tag, className = "", ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function coloured(made, lens) {
  made.style.setProperty("--colour", colourOf.get(lens));
  return made;
}

// Unlike scrollIntoView, this leaves the page itself where it is.
function scrollWithin(box, child) {
  if (!child) return;
  const top = child.getBoundingClientRect().top - box.getBoundingClientRect().top;
  if (top < 0 || top > box.clientHeight * 0.7) box.scrollTop += top - box.clientHeight * 0.3;
}
