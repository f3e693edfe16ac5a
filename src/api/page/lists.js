// The lists of overrides, bans, and keys near their limit. Each walks a whole keyval, so they load less often than the figures.

const LIST_ROWS = 100;
const LIST_PAUSE = 5000;

/** @type {{name: string, headings: string[], member: string, paths: (zones: Zone[]) => string[], row: (item: any) => Row, rank?: (item: any) => number}[]} */
const LISTS = [
  {
    name: "Nearest their limit", headings: ["Key", "Spent", "Share"], member: "keys",
    paths: (zones) => zones.filter((zone) => zone.report).map((zone) => `zones/${encodeURIComponent(zone.name)}/keys?min=0.5&limit=1000`),
    rank: (/** @type {Usage} */ key) => key.share,
    row: (/** @type {Named & Usage} */ key) =>
      ({ key, detail: `${key.zone} · ${limitInWords(key.limit, key.unit)}`, cells: [inUnit(key.spent, key.unit), percent(key.share)] }),
  },
  {
    name: "Overrides", headings: ["Key", "Limit"], member: "overrides",
    paths: () => [`overrides?limit=${LIST_ROWS + 1}`],
    row: (/** @type {Named & Override} */ key) =>
      ({ key, detail: [key.zone, until(key.ends_at), visible(key.note)].filter(Boolean).join(" · "), cells: [limitInWords(key.limit, zoneOf(key)?.unit ?? "requests")] }),
  },
  {
    name: "Bans", headings: ["Key", "Kind"], member: "bans",
    paths: () => [`bans?limit=${LIST_ROWS + 1}`],
    row: (/** @type {Named & Ban} */ key) => ({ key, detail: `${key.zone} · ${until(key.ends_at)}`, cells: [key.dry_run ? "dry run" : "ban"] }),
  },
];

const lists = LISTS.map((list) => {
  const table = new KeyTable(list.headings), remark = element("p", "muted");
  byId("lists").append(Object.assign(element("section", "card", element("h3", "", list.name), table.node, remark), { ariaLabel: list.name }));
  return { ...list, table, remark };
});
let listsLoadedAt = 0, listsDueAt = 0;

/** @type {(list: typeof lists[0], zones: Zone[]) => Promise<string>} */
const loadList = async ({ paths, member, rank = () => 0, row, table }, zones) => {
  try {
    const pages = await Promise.all(paths(zones).map((path) => call(path)));
    const items = pages.flatMap((page) => page[member]).toSorted((a, b) => rank(b) - rank(a));
    table.draw(items.slice(0, LIST_ROWS).map(row));
    if (pages.length === 0) return "Give a quota zone report_size= to see these.";
    if (pages.some((page) => page.incomplete)) return "This list is incomplete: some keys did not fit.";
    if (items.length > LIST_ROWS) return `These are the first ${LIST_ROWS}. The API lists all.`;
    return items.length > 0 ? "" : member === "keys" ? "Nobody has spent half of their limit." : "There are none.";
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
