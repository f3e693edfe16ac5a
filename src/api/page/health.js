// The server's findings, and the figures of all that is not a zone of limits.

/** @type {Record<Status, {style: string, text: string, rank: number}>} */
const STATUSES = {
  ok: { style: "good", text: "live", rank: 0 },
  warning: { style: "trial", text: "needs attention", rank: 1 },
  trouble: { style: "bad", text: "in trouble", rank: 2 },
};

/** One fault of a directory is found for each of its files. @type {(list: HTMLElement, findings: {severity: Status, text: string}[]) => void} */
const drawFindings = (list, findings) => {
  const distinct = [...new Map(findings.map((it) => [it.text, it])).values()];
  if (list.textContent === distinct.map((it) => it.text).join("")) return;
  list.replaceChildren(...distinct.map((it) => element("li", STATUSES[it.severity].style, it.text)));
};

/** @type {(health: Health, subject: string, check: string) => string} */
const styleOf = ({ findings }, subject, check) => {
  const found = findings.find((it) => it.subject === subject && it.check === check);
  return found ? STATUSES[found.severity].style : "muted";
};

/** Areas under 1% are left out, but for the first. @type {(health: Health, subject: string) => HTMLElement[]} */
const fillBars = (health, subject) => health.areas.filter((it) => it.subject === subject)
  .filter((it, index) => index === 0 || 100 * it.used >= it.capacity || it.lost > 0)
  .map(({ area, holds, used, capacity }) => {
    const text = `Room for ${holds}: ${percent(capacity && used / capacity)} used`;
    const bar = Object.assign(element("progress", ""), { max: capacity || 1, value: used, ariaLabel: text });
    return element("div", `fill ${styleOf(health, subject, area)}`, text, bar);
  });

/** @param {Figures} figures */
function drawHealth({ health, stores, idempotency, confirmed, state_files, tokens }) {
  /** @type {(name: string, kind: string, style: string, ...texts: string[]) => HTMLElement} */
  const card = (name, kind, style, ...texts) => element("section", "card",
    element("div", "row", element("h3", "", name), element("span", `badge ${style}`, kind)), ...texts.map((text) => element("p", "muted", text)));
  /** @type {(node: HTMLElement, subject: string) => HTMLElement} */
  const withFill = (node, subject) => {
    node.append(...fillBars(health, subject));
    return node;
  };
  /** @type {(file: StateFile) => HTMLElement} */
  const saved = ({ name, saved_at, fault, failures }) => element("p", styleOf(health, name, "state_file"),
    `${name}: ${saved_at ? `up to date ${age(Date.parse(saved_at))} ago` : fault ? "not kept" : "not saved yet"}`,
    failures ? ` · ${whole(failures)} saves failed` : "");
  const all = [
    ...stores.map(({ name, up, calls }) => withFill(card(name, up ? "store up" : "store down", up ? "good" : "bad", `Calls: ${counts(calls)}`), name)),
    ...tokens ? [card("Tokens", "JWT", "muted", `Requests whose token did not verify: ${counts(tokens.errors)}`)] : [],
    ...(tokens?.key_sets ?? []).map(({ url, keys, fetched_at }) => card(url, "keys", styleOf(health, url, "key_url"),
      fetched_at ? `${inUnit(keys, "keys")}, fetched ${age(Date.parse(fetched_at))} ago` : "not fetched yet")),
    ...idempotency.map(({ name, records, requests }) => withFill(card(name, "idempotency", styleOf(health, name, "records"),
      `${inUnit(records, "records")} now. Requests: ${counts(requests)}`), name)),
    ...confirmed.map(({ key, keys, rejections }) => withFill(card(key, "credentials", "muted", `${inUnit(keys.live, "credentials")} known now`,
      ...rejections ? [`Requests that got 401 or 403: ${whole(rejections.counted)}. Held back for that: ${counts(rejections.requests)}`] : []), key)),
    ...state_files.length ? [element("section", "card files", element("h3", "", "State files"), ...state_files.map(saved))] : [],
  ];
  const scrolled = within(byId("health"), ".files")?.scrollTop;
  byId("health-title").hidden = all.length === 0;
  byId("health").replaceChildren(...all);
  within(byId("health"), ".files")?.scrollTo(0, scrolled);
}
