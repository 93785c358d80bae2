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

function draw(element, data, layout) {
  Plotly.newPlot(element, data, { ...layout, template: { layout: THEME } }, {
    responsive: true,
    displaylogo: false,
    modeBarButtons: [["toImage", "zoom2d", "resetScale2d"]],
    toImageButtonOptions: { format: "svg" },
  });
}

document.querySelectorAll(".chart").forEach((element, i) => {
  const { data, layout, by_step } = CHARTS[i];
  draw(element, data, layout);
  element.parentNode.querySelector("input")?.addEventListener("input", ({ target }) => {
    element.parentNode.querySelector("output").textContent = target.value;
    Plotly.restyle(element, { y: [by_step[target.value - 1]] }, [data.length - 1]);
  });
});
