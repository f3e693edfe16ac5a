// Keeps the figures current, and says so when they are not.

const REFRESH_PAUSE = 1000;
const REFRESH_PATIENCE = 4000;

/** @type {Figures | null} */
let latest = null;
let latestAt = 0;

/** @type {(style: string, text: string, findings: {severity: Status, text: string}[]) => void} */
const drawTop = (style, text, findings) => {
  Object.assign(byId("connection"), { className: `badge ${style}`, textContent: text });
  drawFindings(byId("trouble"), findings);
  // What gets the focus must not hide behind the bar.
  document.documentElement.style.scrollPaddingTop = `${byId("top").offsetHeight + 8}px`;
};

/** @param {Figures} figures */
function drawFigures(figures) {
  const { style, text } = STATUSES[figures.health.status];
  drawTop(style, text, figures.health.findings);
  drawZones(figures);
  drawHealth(figures);
  loadListsIfDue(figures.zones);
}

async function refresh() {
  let staleness = "";
  try {
    /** @type {Figures} */
    const figures = await call("zones", {}, REFRESH_PATIENCE);
    [latest, latestAt] = [figures, Date.now()];
    drawFigures(figures);
  } catch (error) {
    staleness = latest ? `${age(latestAt)} old` : "";
    const text = `${reason(error)}${latest ? " The figures below are old." : ""}`;
    drawTop("bad", `not updating${staleness && `: ${staleness}`}`, [{ severity: "trouble", text }]);
  }
  byId("figures").classList.toggle("stale", staleness !== "");
  document.querySelectorAll(".age").forEach((node) => { node.textContent = staleness; });
  byId("lists-age").textContent = listsLoadedAt ? `${age(listsLoadedAt)} old` : "";
  drawAnswerAge();
  setTimeout(refresh, REFRESH_PAUSE);
}

byId("filter").oninput = () => latest && arrangeZones(latest);
byId("json-link").setAttribute("href", base + "zones");
byId("metrics-link").setAttribute("href", base + "metrics");
refresh();
