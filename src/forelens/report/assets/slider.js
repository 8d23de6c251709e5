// Each bar carries one ready-made frame for each horizon, so no figure is worked out here.
const slider = document.querySelector("#horizon");
const horizons = JSON.parse(slider.dataset.horizons);

function show() {
  const horizon = horizons[slider.value];
  const tokens = `${horizon} ${horizon === 1 ? "token" : "tokens"}`;
  document.querySelector("#horizon-shown").value = tokens;
  slider.setAttribute("aria-valuetext", tokens);
  for (const bar of document.querySelectorAll(".bar")) {
    const { texts, lengths } = JSON.parse(bar.dataset.frames)[slider.value];
    for (const [part, text] of Object.entries(texts)) {
      bar.querySelector(`.${part}`).textContent = text;
    }
    for (const [name, length] of Object.entries(lengths)) {
      bar.style.setProperty(`--${name}`, length ?? 0);
    }
    bar.classList.toggle("missing", lengths.value === null);
    bar.querySelector(".floor").hidden = lengths.floor === null;
  }
}

slider.addEventListener("input", show);
addEventListener("pageshow", show);
show();
