const AXIS = { gridcolor: "#eceef2", zerolinecolor: "#c9ced6", automargin: true, exponentformat: "e" };
const THEME = {
  colorway: COLOURS,
  font: { family: "system-ui, sans-serif", size: 12, color: "#3a4452" },
  margin: { t: 30, r: 8, b: 40, l: 44 },
  legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
  hovermode: "x unified",
  xaxis: AXIS,
  yaxis: { ...AXIS, hoverformat: ".4~g" },
};

// Where there is a touch screen, a swipe must scroll the page. With a mouse, a drag zooms and a double click resets.
const DRAG = matchMedia("(any-pointer: coarse)").matches ? false : "zoom";

function draw(element, data, layout) {
  const themed = { ...layout, dragmode: DRAG, template: { layout: THEME } };
  Plotly.newPlot(element, data, themed, { responsive: true, displayModeBar: false });
}

// Saves a chart as it is shown, under its section's title and its own.
function save(element, title) {
  const escaped = Object.assign(document.createElement("p"), { textContent: title }).innerHTML;
  const layout = { ...element.layout, title: { text: escaped, y: 0.97 }, margin: { ...THEME.margin, t: 90 } };
  const filename = title.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-");
  Plotly.downloadImage({ data: element.data, layout }, { format: "svg", filename, width: 800, height: 480 });
}

document.querySelectorAll(".chart").forEach((element, i) => {
  const { title, data, layout, by_step } = CHARTS[i], card = element.parentNode;
  const section = card.parentNode.previousElementSibling.textContent;
  draw(element, data, layout);
  card.querySelector(".save").onclick = () => save(element, `${section}: ${title}`);
  card.querySelector("input")?.addEventListener("input", ({ target }) => {
    card.querySelector("output").textContent = target.value;
    Plotly.restyle(element, { y: [by_step[target.value - 1]] }, [data.length - 1]);
  });
});
