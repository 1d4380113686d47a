"use strict";

// Every table is complete without this script. It adds sorting, and keeps long tables short:
// a browser takes seconds to lay out the 18,000 tensors of a mixture of experts.
const PAGE = 40;
const byName = new Intl.Collator("en", { numeric: true }).compare;

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

// Empty cells come last in either direction.
function sorted(rows, column, numeric, direction) {
  const key = (cell) => (numeric ? Number(cell.dataset.n) : cell.textContent);
  const compare = numeric ? (a, b) => a - b : byName;
  const keyed = rows.map((row) => {
    const cell = row.cells[column];
    return { row, empty: !cell.firstChild, key: key(cell) };
  });
  keyed.sort((a, b) => a.empty - b.empty || (a.empty ? 0 : direction * compare(a.key, b.key)));
  return keyed.map(({ row }) => row);
}

function enhance(table) {
  const body = table.tBodies[0];
  const headers = [...table.tHead.rows[0].cells];
  let rows = [...body.rows];
  let limit = PAGE;

  const filter = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter" });
  const status = element("span");
  const more = element("button", { textContent: "Show more" });
  function show() {
    const matching = rows.filter((row) => row.cells[0].textContent.includes(filter.value));
    const shown = matching.slice(0, limit);
    body.replaceChildren();
    shown.forEach((row) => body.append(row));
    status.textContent = `${shown.length} of ${matching.length.toLocaleString("en")} rows`;
    more.hidden = shown.length === matching.length;
  }

  headers.forEach((header, column) => {
    header.replaceChildren(element("button", { textContent: header.textContent }));
    header.addEventListener("click", () => {
      const ascending = header.ariaSort !== "ascending";
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", ascending ? "ascending" : "descending");
      rows = sorted(rows, column, header.classList.contains("n"), ascending ? 1 : -1);
      show();
    });
  });

  if (rows.length > PAGE) {
    const controls = element("div", { className: "controls" });
    controls.append(filter, status, more);
    table.parentElement.before(controls);
    filter.addEventListener("input", show);
    more.addEventListener("click", () => {
      limit *= 10;
      show();
    });
    show();
  }
  table.classList.add("ready");
}

document.querySelectorAll("table").forEach(enhance);
addEventListener("beforeprint", () => {
  document.querySelectorAll("details").forEach((details) => (details.open = true));
});
