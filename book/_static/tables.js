// A table that is wider than the page is shown a row at a time, each cell under its column's
// heading. The class `stacked` is styled in shardwise.css.

function stackWideTables() {
  for (const table of document.querySelectorAll(".bd-article table.table:has(thead)")) {
    const headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent.trim());
    for (const cell of table.querySelectorAll("td")) {
      cell.dataset.heading = headings[cell.cellIndex];
    }
    table.classList.remove("stacked");
    table.classList.toggle("stacked", table.offsetWidth > table.closest("section").offsetWidth + 1);
  }
}

for (const event of ["load", "resize"]) window.addEventListener(event, stackWideTables);
