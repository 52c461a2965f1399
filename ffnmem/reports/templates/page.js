for (const button of document.querySelectorAll("table.sortable th button")) {
  button.addEventListener("click", () => {
    const header = button.parentElement;
    const body = header.closest("table").tBodies[0];
    const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    const numeric = header.classList.contains("number");
    const value = (row) => {
      const cell = row.cells[header.cellIndex];
      return numeric ? Number(cell.dataset.value.replace("inf", "Infinity")) : cell.textContent;
    };
    const compare = numeric
      ? (a, b) => isNaN(a) - isNaN(b) || sign * ((a > b) - (a < b))
      : (a, b) => sign * a.localeCompare(b, "zh", { numeric: true });
    body.append(...[...body.rows].sort((a, b) => compare(value(a), value(b))));
    for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  });
}

for (const view of document.querySelectorAll(".ffnmem-circuit")) {
  const all = (selector) => [...view.querySelectorAll(selector)];
  const slider = view.querySelector("input");
  const prune = () => {
    const linked = new Set(["answer"]);
    for (const edge of all("line")) {
      if (!edge.classList.toggle("pruned", Number(edge.dataset.rank) > slider.valueAsNumber)) {
        linked.add(edge.dataset.source).add(edge.dataset.target);
      }
    }
    for (const unit of all(".unit")) unit.classList.toggle("pruned", !linked.has(unit.dataset.node));
    view.querySelector("output").textContent = `the strongest ${slider.value}`;
  };
  const choose = (unit) => {
    for (const other of all("[data-unit]")) other.classList.toggle("chosen", other.dataset.unit === unit.dataset.unit);
  };
  for (const unit of all(".unit")) {
    for (const event of ["click", "focus"]) unit.addEventListener(event, () => choose(unit));
  }
  for (const edge of all("line")) {
    edge.addEventListener("mouseover", () => (view.querySelector(".effect").textContent = edge.textContent));
  }
  slider.addEventListener("input", prune);
  view.classList.add("live");
  prune();
}
