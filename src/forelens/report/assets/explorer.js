// Picks a thought and a position in it. The other scripts draw what is picked.
const explorer = document.querySelector("#explorer");
const picker = explorer.querySelector("select");
const text = explorer.querySelector(".thought");
const packed = JSON.parse(document.querySelector("#thoughts").textContent);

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
  picker.value = number;
  const unpacked = await unpack(packed[number]);
  if (picker.value !== String(number)) return;
  thought = new Thought(unpacked);
  held = position !== undefined;
  explorer.querySelector(".question").textContent = thought.question;
  explorer.querySelector(".about").textContent = thought.about;
  explorer.querySelector(".reply").textContent = thought.reply && `Then it wrote: ${thought.reply}`;
  drawText(text, thought);
  drawRankMaps(explorer.querySelector(".rank-maps"), thought, show);
  explorer.querySelector(".reading").hidden = !thought.positions.length;
  reveal(position ?? thought.firstForesight());
  explorer.dataset.thought = number;
}

function show(position) {
  if (!(position in thought.positions)) return;
  at = position;
  lightText(text, thought, at);
  drawReadings(explorer.querySelector(".reading"), thought, at);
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

picker.addEventListener("change", () => open(picker.value));

text.addEventListener("pointerover", ({ target, pointerType }) => {
  if (!held && pointerType === "mouse" && target.dataset.at) show(Number(target.dataset.at));
});
text.addEventListener("click", ({ target }) => {
  const clicked = Number(target.dataset.at);
  held = clicked in thought.positions && !(held && clicked === at);
  show(clicked);
});
text.addEventListener("keydown", (event) => {
  const by = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
  if (event.key === "Escape") held = false;
  if (by === undefined) return;
  event.preventDefault();
  step(by);
});

explorer.addEventListener("click", async ({ target }) => {
  const { step: by, readout, example, position } = target.closest("button, td")?.dataset ?? {};
  if (by) step(Number(by));
  if (readout) {
    thought.turnTo(Number(readout));
    show(at);
  }
  if (example) {
    await open(example, Number(position));
    picker.parentElement.scrollIntoView();
    text.focus({ preventScroll: true });
  }
});

open(0);
