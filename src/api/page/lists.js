// The lists of keys near their limit, blocks, overrides and bans. Each walks a whole keyval, so they load less often than the figures.

const LIST_ROWS = 100;
const LIST_PAUSE = 5000;

/** @type {(zone: Zone) => string} */
const reportPath = (zone) => `zones/${encodeURIComponent(zone.name)}/keys?`;

/** @type {(name: string) => Pick<List, "member" | "paths" | "files" | "none">} */
const plainList = (name) => ({
  member: name, none: "There are none.",
  paths: () => [`${name}?limit=${LIST_ROWS + 1}`],
  files: () => [{ name, title: "Download as CSV", path: `${name}?` }],
});

/** @type {List[]} */
const LISTS = [
  {
    name: "Nearest their limit", headings: ["Key", "Spent", "Share"], member: "keys", none: "Nobody has spent half of their limit.",
    paths: (zones) => zones.filter((zone) => zone.report).map((zone) => `${reportPath(zone)}sort=share&min=0.5&limit=${LIST_ROWS + 1}`),
    files: (zones) => zones.filter((zone) => zone.report).flatMap((zone) => [
      { name: zone.name, title: `${zone.name}, this window`, path: reportPath(zone) },
      ...zone.sliding ? [] : [{ name: `${zone.name}-previous`, title: `${zone.name}, the one before`, path: `${reportPath(zone)}window=previous&` }],
    ]),
    rank: (/** @type {Usage} */ key) => key.share,
    row: (/** @type {Named & Usage} */ key) => ({
      key,
      detail: [key.zone, limitInWords(key.limit, key.unit), key.used !== key.spent && `used ${inUnit(key.used, key.unit)} in all`,
        until(key.window_ends_at)].filter(Boolean).join(" · "),
      cells: [inUnit(key.spent, key.unit), percent(key.share)],
    }),
  },
  {
    name: "Blocks", headings: ["Caller"], ...plainList("blocks"),
    row: (/** @type {Named & Block} */ key) => ({ key, detail: [until(key.ends_at), visible(key.note)].filter(Boolean).join(" · "), cells: [] }),
  },
  {
    name: "Overrides", headings: ["Key", "Limit"], ...plainList("overrides"),
    row: (/** @type {Named & Override} */ key) => ({
      key,
      detail: [key.zone, until(key.ends_at), visible(key.note)].filter(Boolean).join(" · "),
      cells: [limitInWords(key.limit, zoneOf(key)?.unit ?? "requests")],
    }),
  },
  {
    name: "Bans", headings: ["Key", "Kind"], ...plainList("bans"),
    row: (/** @type {Named & Ban} */ key) => ({ key, detail: `${key.zone} · ${until(key.ends_at)}`, cells: [key.dry_run ? "dry run" : "ban"] }),
  },
];

const lists = LISTS.map((list) => {
  const table = new KeyTable(list.headings), remark = element("p", "muted"), downloads = element("div", "downloads"), saved = element("p", "saved");
  const card = element("section", "card", element("h3", "", list.name), table.node, remark, downloads, Object.assign(saved, { role: "status" }));
  byId("lists").append(Object.assign(card, { ariaLabel: list.name }));
  return { ...list, table, remark, downloads, saved };
});
let listsLoadedAt = 0, listsDueAt = 0;

/** @type {(list: typeof lists[0], files: CsvFile[]) => void} */
const drawDownloads = ({ downloads, saved }, files) => {
  const names = files.map((file) => file.name).join("/");
  if (downloads.dataset.names === names) return;
  downloads.dataset.names = names;
  /** @type {(file: CsvFile) => Promise<void>} */
  const save = async ({ path, name }) => {
    const say = (/** @type {string} */ style, /** @type {string} */ textContent) => Object.assign(saved, { className: `saved ${style}`, textContent });
    say("muted", "Downloading…");
    await download(path, name).then(
      (isComplete) => isComplete ? say("good", `${name}.csv is ready.`) : say("trial", `${name}.csv is ready, but may lack some keys or usage.`),
      (error) => say("bad", reason(error)));
  };
  const buttons = files.map((file) => button("link", file.title, () => save(file)));
  downloads.replaceChildren(...buttons.length > 1 ? [element("details", "", element("summary", "", "Download as CSV"), ...buttons)] : buttons);
};

/** @type {(list: typeof lists[0], zones: Zone[]) => Promise<string>} */
const loadList = async (list, zones) => {
  const { paths, member, rank = () => 0, row, table } = list;
  try {
    const pages = await Promise.all(paths(zones).map((path) => call(path)));
    const items = pages.flatMap((page) => page[member]).toSorted((a, b) => rank(b) - rank(a));
    table.draw(items.slice(0, LIST_ROWS).map(row));
    drawDownloads(list, items.length || member === "keys" ? list.files(zones) : []);
    if (pages.length === 0) return "Give a quota zone report_size= to see these.";
    if (pages.some((page) => page.incomplete)) return "This list may be incomplete.";
    if (items.length > LIST_ROWS) return `These are the first ${LIST_ROWS}. The CSV has all.`;
    return items.length > 0 ? "" : list.none;
  } catch (error) {
    table.draw([], true);
    return `Not known: ${reason(error)}`;
  }
};

/** @param {Zone[]} zones */
async function loadListsIfDue(zones) {
  const start = Date.now();
  if (start < listsDueAt || document.hidden) return;
  listsDueAt = Infinity;
  await Promise.all(lists.map(async (list) => setText(list.remark, await loadList(list, zones))));
  listsLoadedAt = Date.now();
  listsDueAt = Math.min(listsDueAt, listsLoadedAt + Math.max(LIST_PAUSE, 50 * (listsLoadedAt - start)));
}
