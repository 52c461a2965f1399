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
