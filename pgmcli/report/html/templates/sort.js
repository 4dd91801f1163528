const collator = new Intl.Collator("en", { numeric: true });

function compareCells(a, b, sign) {
  if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent; // empty cells sort last
  const difference = Number(a.dataset.number ?? a.textContent) - Number(b.dataset.number ?? b.textContent);
  return sign * (Number.isNaN(difference) ? collator.compare(a.textContent, b.textContent) : difference);
}

for (const headerCell of document.querySelectorAll(".sortable th")) {
  headerCell.addEventListener("click", () => {
    const sign = headerCell.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const siblingCell of headerCell.parentElement.cells) siblingCell.removeAttribute("aria-sort");
    headerCell.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const tableBody = headerCell.closest("table").tBodies[0];
    const columnIndex = headerCell.cellIndex;
    tableBody.append(...[...tableBody.rows].sort((a, b) => compareCells(a.cells[columnIndex], b.cells[columnIndex], sign)));
  });
}
