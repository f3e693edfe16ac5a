// One card for each zone.

/** A caller who was refused within so many seconds is listed first. */
const RECENT = 10;

/** @type {Map<string, {node: HTMLElement, samples: Sample[], callers: KeyTable}>} */
let cards = new Map();

/** @type {(bar: HTMLElement, used: number, capacity: number) => HTMLElement} */
const drawFill = (bar, used, capacity) =>
  Object.assign(bar, { max: capacity, value: used, ariaLabel: "Fill", className: used >= NEARLY_FULL * capacity ? "bad" : "" });

/** @param {string} name */
function newCard(name) {
  const template = /** @type {HTMLTemplateElement} */ (byId("zone-card"));
  const node = within(/** @type {DocumentFragment} */ (template.content.cloneNode(true)), "section");
  const callers = new KeyTable(["Most refused", "Refused", "Dry run"]);
  within(node, ".callers").append(callers.node);
  return { node: Object.assign(node, { ariaLabel: `Zone ${name}` }), samples: [], callers };
}

/** @type {(zone: Zone) => Row[]} */
const callerRows = (zone) => zone.most_refused
  .toSorted((a, b) => Number(b.seconds_ago < RECENT) - Number(a.seconds_ago < RECENT))
  .map(({ label, id, refused, dry_run, seconds_ago }) => ({
    key: { zone: zone.name, label: zone.shared_id ? "everyone" : label, id },
    detail: seconds_ago < RECENT ? "now" : `${span(seconds_ago)} ago`,
    cells: [whole(refused - dry_run), whole(dry_run)],
  }));

/** @type {(zone: Zone) => string} */
const causesOf = ({ requests, rejected_for: { no_room, no_store, blocked } }) => no_room + no_store + blocked === 0 ? "" : "Refused: " +
  counts({ over_the_limit: requests.rejected - no_room - no_store - blocked, for_lack_of_room: no_room, for_lack_of_the_store: no_store, blocked });

/** @param {Figures} figures */
function drawZones(figures) {
  const before = [...cards.keys()].join("/");
  cards = new Map(figures.zones.map(({ name }) => [name, cards.get(name) ?? newCard(name)]));
  if ([...cards.keys()].join("/") !== before) byId("zones").replaceChildren(...[...cards.values()].map((card) => card.node));
  byId("no-zones").hidden = cards.size > 0;
  [...cards.values()].forEach((card, index) => {
    const zone = figures.zones[index], { name, keys, llm, queue, shared_id } = zone;
    /** @type {(selector: string, text: string | null) => void} */
    const put = (selector, text) => setText(within(card.node, selector), text ?? "");
    put("h3", name);
    put(".limit", zone.limit.includes("$") ? "by plan" : zone.type === "concurrency" ? `${zone.limit} at once` : zone.limit);
    put(".dry-run", zone.dry_run ? (zone.enforced ? "partly dry run" : "dry run") : zone.enforced ? "" : "not applied");
    const about = [zone.sliding ? "sliding quota" : zone.type, llm && `in ${spaced(zone.unit)}`, zone.scope, zone.store && `store ${zone.store}`];
    put(".about", about.filter(Boolean).join(" · "));
    put(".causes", causesOf(zone));
    put(".queue", queue && `Queue: ${whole(queue.depth)} waiting. Waits: ${counts(queue.waits)}`);
    const unpriced = llm?.unpriced ? `. ${llm.unpriced} lacked a price` : "";
    put(".metered", llm && `${inUnit(llm.charged, zone.unit)} charged. Calls: ${counts(llm.calls)}${unpriced}`);
    put(".live", `${whole(keys.live)} of ${whole(keys.capacity)} keys${zone.store ? " on this node" : ""}` +
      (keys.forgotten ? ` · ${whole(keys.forgotten)} forgotten` : ""));
    drawFill(within(card.node, "progress"), keys.live, keys.capacity);
    drawTrouble(within(card.node, ".trouble"), troubleOf(zone, figures));
    card.samples = drawTraffic(card.node, zone, card.samples);
    card.callers.draw(callerRows(zone));
    within(card.node, ".shared").hidden = !shared_id;
    within(card.node, ".shared button").onclick = () => choose({ zone: name, label: "everyone", id: shared_id ?? "" });
  });
}
