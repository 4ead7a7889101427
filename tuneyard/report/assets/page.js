"use strict";

// A cell sorts by its data-value, else by its text. Empty values stay last in both directions.
function sortBy(table, heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const words = new Intl.Collator("en", { numeric: true });
  const keyed = [...table.tBodies[0].rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: cell.dataset.value ?? cell.textContent };
  });
  keyed.sort((a, b) => {
    if (a.key === "" || b.key === "") return (a.key === "") - (b.key === "");
    const gap = Number(a.key) - Number(b.key);
    return sign * (Number.isNaN(gap) ? words.compare(a.key, b.key) : gap);
  });
  table.tBodies[0].append(...keyed.map(({ row }) => row));
  table.parentElement.scrollTop = 0;
}

for (const table of document.querySelectorAll("table.sortable")) {
  for (const heading of table.tHead.rows[0].cells) {
    heading.tabIndex = 0;
    heading.onclick = () => sortBy(table, heading);
    heading.onkeydown = (event) => event.key === "Enter" && sortBy(table, heading);
  }
}

for (const button of document.querySelectorAll(".command button")) {
  button.onclick = async () => {
    const code = button.parentElement.querySelector("code");
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected"; // No clipboard in a frame, or over plain http.
    }
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}

// One at a time, so that the page can be read and scrolled meanwhile.
(async () => {
  const { figures, config } = JSON.parse(document.getElementById("plots").textContent);
  for (const [name, { data, layout }] of Object.entries(figures)) {
    await new Promise((resolve) => setTimeout(resolve));
    await Plotly.newPlot(document.getElementById(name), data, layout, config);
  }
  document.body.dataset.drawn = "true";
})();
