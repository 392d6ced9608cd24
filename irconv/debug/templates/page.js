function centre(element) {
  const frame = element.closest(".scroll");
  const [inner, outer] = [element, frame].map((item) => item.getBoundingClientRect());
  frame.scrollTop += inner.top - outer.top - (outer.height - inner.height) / 2;
  if (element.matches("g")) frame.scrollLeft += inner.left - outer.left - (outer.width - inner.width) / 2;
}

// Shows a view beside those of the blocks around it.
function show(view) {
  const path = [];
  for (let item = view; item; item = document.getElementById(item.dataset.parent)) path.push(item);
  for (const item of document.querySelectorAll("figure")) item.hidden = !path.includes(item);
  for (const block of document.querySelectorAll(".block")) {
    block.classList.toggle("open", path.some((item) => item.id === block.dataset.opens));
  }
  for (const item of path) {
    const box = item.querySelector("g.open") ?? item.querySelector("g.first") ?? item.querySelector("g");
    centre(box);
  }
  view.parentElement.scrollLeft = view.parentElement.scrollWidth;
}

for (const block of document.querySelectorAll(".block")) {
  const open = () => show(document.getElementById(block.dataset.opens));
  block.addEventListener("click", open);
  block.addEventListener("keydown", (event) => event.key === "Enter" && open());
}
const innermost = [...document.querySelectorAll("figure:not([hidden])")].pop();
if (innermost) show(innermost);
document.querySelectorAll("li.first").forEach(centre);
