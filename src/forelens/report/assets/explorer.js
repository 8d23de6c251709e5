// Picks a thought and a position in it. The other scripts draw what is picked.
const explorer = document.querySelector("#explorer");
const picker = explorer.querySelector(".picker");
const text = explorer.querySelector(".thought");
const packed = JSON.parse(document.querySelector("#thoughts").textContent);

// The number of the thought that is shown, or is being unpacked.
let wanted;
let thought;
let at;
// A click holds the position, so that the pointer can cross the text without changing it.
let held = false;

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

async function open(number, position) {
  picker.value = wanted = String(number);
  const unpacked = await unpack(packed[number]);
  if (picker.value !== String(number)) return;
  thought = new Thought(unpacked);
  held = position !== undefined;
  explorer.querySelector(".question").textContent = thought.question;
  explorer.querySelector(".about").textContent = thought.about;
  explorer.querySelector(".reply").textContent = thought.reply && `Then it wrote: ${thought.reply}`;
  drawText(text, thought);
  drawReadouts(explorer.querySelector(".readouts"), thought);
  drawRankMaps(explorer.querySelector(".rank-maps"), thought, reader);
  for (const part of explorer.querySelectorAll(".reading, .every-layer")) {
    part.hidden = !thought.positions.length;
  }
  reveal(position ?? thought.firstForesight());
  explorer.dataset.thought = number;
}

function show(position) {
  if (!(position in thought.positions)) return;
  at = position;
  lightText(text, thought, at);
  drawReadings(explorer, thought, at);
  moveRankCursors(explorer, thought, at);
}

function reveal(position) {
  show(position);
  scrollWithin(text, text.querySelector(".current"));
}

function step(by) {
  held = true;
  reveal(Math.max(0, Math.min(thought.positions.length - 1, at + by)));
}

const reader = {
  // A finger that crosses the page is scrolling it, so only a mouse points.
  point({ pointerType }, position) {
    if (!held && pointerType === "mouse") show(position());
  },
  pick(position) {
    held = position in thought.positions && !(held && position === at);
    show(position);
  },
  step(event, by = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key]) {
    if (event.key === "Escape") held = false;
    if (by === undefined) return;
    event.preventDefault();
    step(by);
  },
};

function turnTo(readout) {
  thought.turnTo(Number(readout));
  show(at);
}

text.addEventListener("pointerover", (event) => reader.point(event, () => Number(event.target.dataset.at)));
text.addEventListener("click", ({ target }) => reader.pick(Number(target.dataset.at)));
text.addEventListener("keydown", (event) => reader.step(event));
explorer.addEventListener("change", ({ target }) => (target === picker ? open : turnTo)(target.value));

document.addEventListener("click", async ({ target }) => {
  const { step: by, readout, example, position } = target.closest("button, td")?.dataset ?? {};
  if (by) step(Number(by));
  if (readout) turnTo(readout);
  if (example) {
    pickedLayers.clear();
    await open(example, Number(position));
    picker.parentElement.scrollIntoView();
    text.focus({ preventScroll: true });
  }
});

// After Back, a browser may restore the picker without telling of the change.
addEventListener("pageshow", () => wanted !== picker.value && open(picker.value));
open(0);
