for (const box of document.querySelectorAll(".sortable")) {
  const body = box.querySelector("tbody");
  const filter = box.querySelector("input");
  const text = (row, column) => row.cells[column].textContent;

  filter?.addEventListener("input", () => {
    const words = filter.value.toLowerCase().split(/\s+/);
    for (const row of body.rows) {
      const content = [...row.cells].map(cell => cell.textContent).join(" ").toLowerCase();
      row.hidden = !words.every(word => content.includes(word));
    }
  });

  box.querySelectorAll("th").forEach((heading, column, headings) => heading.addEventListener("click", () => {
    const isNumber = heading.classList.contains("number");
    const before = heading.getAttribute("aria-sort");
    const falls = before ? before === "ascending" : isNumber;
    const compare = isNumber
      ? (a, b) => a.replaceAll(",", "") - b.replaceAll(",", "")
      : (a, b) => a.localeCompare(b, "en", { numeric: true });
    headings.forEach(other => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", falls ? "descending" : "ascending");
    body.append(...[...body.rows].sort((first, second) => {
      const [a, b] = [text(first, column), text(second, column)];
      return a && b ? compare(a, b) * (falls ? -1 : 1) : !a - !b;  // empty cells come last
    }));
  }));
}
