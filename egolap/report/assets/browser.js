const byId = (id) => document.getElementById(id);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const fixed = (value) => (value === null ? "" : value.toFixed(2));

// Each view: its horizontal and vertical column of a motion, and their titles.
const VIEWS = [[1, 0, "left (cm)", "forward (cm)"], [0, 2, "forward (cm)", "up (cm)"]];

function plotArm(element, group, arm) {
  const valid = group.completions.filter((each) => each.motion).reverse();
  const target = group.motion[arm], data = [];
  const layout = { grid: { rows: 1, columns: 2, pattern: "independent", xgap: 0.25 }, hovermode: "closest", height: 280 };
  VIEWS.forEach(([x, y, xTitle, yTitle], view) => {
    const id = view ? "2" : "", on = { xaxis: `x${id}`, yaxis: `y${id}`, showlegend: !view };
    const values = (column) => valid.map((each) => each.motion[7 * arm + column]);
    const marker = { size: 9, opacity: 0.75, color: valid.map((each) => -each.rank),
                     colorscale: [[0, "#d55e00"], [0.5, "#c9ced6"], [1, "#0072b2"]] };
    data.push({ ...on, name: "completions, blue for the better", mode: "markers", x: values(x), y: values(y), marker,
                text: valid.map((each) => `#${each.rank}`), hoverinfo: "text+x+y" });
    data.push({ ...on, name: group.motion.length > 1 ? `${["left", "right"][arm]} target` : "target",
                x: [0, target[x]], y: [0, target[y]], line: { color: "#1c2430", width: 1 },
                marker: { symbol: ["circle", "star-open"], size: [4, 15] } });
    layout[`xaxis${id}`] = { title: { text: xTitle }, autorange: x === 1 ? "reversed" : true };
    layout[`yaxis${id}`] = { title: { text: yTitle, standoff: 2 }, scaleanchor: `x${id}` };
  });
  draw(element, data, layout);
}

function completionRow(each) {
  const row = make("tr", { className: each.invalid_reason ? "invalid" : "" });
  const text = make("td", { className: "text" });
  if (each.rationale) text.append(make("i", { textContent: each.rationale, className: "rationale" }));
  text.append(each.invalid_reason ? `${each.action} (${each.invalid_reason})` : each.action);
  const numbers = [each.reward, each.advantage, each.translation_cost, each.rotation_cost, each.gripper_cost];
  row.append(make("td", { textContent: each.rank }), text);
  row.append(...numbers.map((value) => make("td", { textContent: fixed(value) })));
  return row;
}

function showGroup(group) {
  const images = group.images.map(({ camera, url }) => make("img", { src: url, alt: camera, title: camera }));
  byId("images").replaceChildren(...(images.length ? images : ["No images: the run's set is not where the run recorded it."]));
  byId("instruction").textContent = group.instruction;
  byId("target").textContent = group.target;
  byId("completions").replaceChildren(...group.completions.map(completionRow));
  labelCells(byId("completions").parentNode);
  [...byId("motions").children].forEach((plot) => Plotly.purge(plot));
  byId("motions").replaceChildren();
  group.motion.forEach((_, arm) => plotArm(byId("motions").appendChild(make("div")), group, arm));
}

byId("group").append(...GROUPS.map((group) => make("option", {
  textContent: `Step ${group.step}: ${group.kind} group (episode ${group.episode}, frame ${group.frame})`,
})));
byId("group").onchange = (event) => showGroup(GROUPS[event.target.selectedIndex]);
showGroup(GROUPS[0]);
