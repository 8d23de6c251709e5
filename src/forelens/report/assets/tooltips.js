// Each mark of a chart carries its figures as its accessible label.
const tooltip = document.querySelector("#tooltip");

function follow(event) {
  const mark = event.target.closest(".chart .role-mark [aria-label]");
  tooltip.hidden = !mark;
  if (!mark) return;
  tooltip.textContent = mark.getAttribute("aria-label");
  tooltip.style.left = "0";
  const furthest = document.documentElement.clientWidth - tooltip.offsetWidth - 8;
  tooltip.style.left = `${Math.min(event.clientX + 12, furthest)}px`;
  tooltip.style.top = `${event.clientY - tooltip.offsetHeight - 12}px`;
}

document.addEventListener("pointermove", follow);
document.addEventListener("pointerdown", follow);
document.addEventListener("scroll", () => (tooltip.hidden = true));
