// In a narrow window, each row of a table becomes a card, whose cells show their column's heading.
function labelCells(table) {
  const headings = [...table.querySelectorAll("th")].map((th) => th.textContent);
  for (const cell of table.querySelectorAll("td")) cell.dataset.label = headings[cell.cellIndex] ?? "";
}
document.querySelectorAll("table").forEach(labelCells);

// A link to each section. Those with controls come first, so that the keyboard reaches them quickly.
const sections = [...document.querySelectorAll("h2")];
sections.sort((a, b) => ("first" in b.dataset) - ("first" in a.dataset));
sections.forEach((heading, i) => {
  heading.id = `section-${i}`;
  const text = heading.dataset.short ?? heading.textContent;
  document.querySelector("nav").append(Object.assign(document.createElement("a"), { href: `#${heading.id}`, text }));
});
