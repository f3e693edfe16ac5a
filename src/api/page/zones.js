// One card for each zone.

/** A caller who was refused within so many seconds is being refused now. */
const RECENT = 10;
/** Fewer need no filter. */
const MANY_ZONES = 7;

/** @type {Map<string, {node: HTMLElement, samples: Sample[], now: KeyTable, most: KeyTable}>} */
let cards = new Map();

/** @param {string} name */
function newCard(name) {
  const template = /** @type {HTMLTemplateElement} */ (byId("zone-card"));
  const node = within(/** @type {DocumentFragment} */ (template.content.cloneNode(true)), "section");
  const [now, most] = ["Refused now", "Refused most"].map((title) => new KeyTable([title, "Requests", "Dry run"]));
  within(node, ".most").append(most.node);
  within(node, ".now").append(now.node);
  return { node: Object.assign(node, { ariaLabel: `Zone ${name}` }), samples: [], now, most };
}

/** @type {(zone: Zone, callers: Caller[]) => Row[]} */
const callerRows = (zone, callers) => callers.map(({ refused, dry_run, seconds_ago, ...key }) => ({
  key: { ...key, zone: zone.name, label: zone.shared_id ? "everyone" : key.label },
  detail: seconds_ago < RECENT ? "now" : `last refused ${span(seconds_ago)} ago`,
  cells: [whole(refused - dry_run), whole(dry_run)],
}));

/** @type {(zone: Zone) => string} */
const causesOf = ({ requests, rejected_for: causes }) => {
  const others = Object.values(causes).reduce((sum, count) => sum + count);
  return others === 0 ? "" : "Refused: " + counts({
    "over the limit": requests.rejected - others,
    "for lack of room": causes.no_room,
    "for lack of the store": causes.no_store,
    "blocked": causes.blocked,
    "for a missing key or a bad request (4xx)": causes.bad_request,
    "for a fault (5xx): see the error log": causes.error,
  });
};

/** @type {(queue: Queue) => string} */
const waitsOf = ({ waits, wait_seconds, p95_seconds }) => {
  const count = Object.values(waits).reduce((sum, count) => sum + count);
  const times = `. They took ${waitTime(wait_seconds / count)} on average, and ${p95_seconds ? `95% at most ${waitTime(p95_seconds)}` : "over 5% more than a minute"}.`;
  return counts(waits) + (count ? times : "");
};

/** @type {(zone: Zone) => string} */
const delaysOf = ({ requests, delay_seconds }) => [["delayed", "Delays took"], ["delayed_dry_run", "Delays would take"]]
  .filter(([result]) => delay_seconds[result] > 0)
  .map(([result, words]) => `${words} ${waitTime(delay_seconds[result] / requests[result])} on average.`).join(" ");

/** @type {(health: Health, name: string) => Finding[]} */
const findingsFor = (health, name) => health.findings.filter((it) => it.zones.includes(name));

/** Those in trouble come first, and no filter hides them. @param {Figures} figures */
function arrangeZones({ zones, health }) {
  const filter = /** @type {HTMLInputElement} */ (byId("filter")), wanted = filter.value.trim().toLowerCase();
  const rank = (/** @type {string} */ name) => STATUSES[findingsFor(health, name)[0]?.severity ?? "ok"].rank;
  const names = zones.map((zone) => zone.name).toSorted((a, b) => rank(b) - rank(a));
  const matching = names.filter((name) => name.toLowerCase().includes(wanted));
  const nodes = names.filter((name) => rank(name) > 0 || matching.includes(name)).flatMap((name) => cards.get(name)?.node ?? []);
  const shown = byId("zones").children;
  if (nodes.length !== shown.length || nodes.some((node, index) => node !== shown[index])) byId("zones").replaceChildren(...nodes);
  filter.hidden = zones.length < MANY_ZONES && !wanted;
  setText(byId("zone-count"), zones.length === 0 ? "The configuration has no limit_id_zone."
    : wanted && `${matching.length} of ${zones.length} zones match.${nodes.length > matching.length ? " Those in trouble stay." : ""}`);
}

/** @param {Figures} figures */
function drawZones(figures) {
  cards = new Map(figures.zones.map(({ name }) => [name, cards.get(name) ?? newCard(name)]));
  [...cards.values()].forEach((card, index) => {
    const zone = figures.zones[index], { name, keys, llm, queue, dry_run_queue, shared_id, most_refused } = zone;
    /** @type {(selector: string, text: string | null) => void} */
    const put = (selector, text) => setText(within(card.node, selector), text ?? "");
    put("h3", name);
    put(".limit", limitInWords(zone.limit, zone.unit));
    put(".dry-run", zone.dry_run ? (zone.enforced ? "partly dry run" : "dry run") : zone.enforced ? "" : "not applied");
    const about = [zone.sliding ? "sliding quota" : zone.type, llm && `in ${spaced(zone.unit)}`, zone.anchor && `from day ${zone.anchor}`, zone.scope, zone.store && `store ${zone.store}`];
    put(".about", about.filter(Boolean).join(" · "));
    put(".unused", zone.enforced || zone.dry_run ? "" : "No location applies this zone, so it limits nothing.");
    put(".since", `Requests since ${dated(zone.since)}`);
    put(".causes", causesOf(zone));
    put(".delays", delaysOf(zone));
    put(".queue", queue && zone.enforced ? `Queue: ${inUnit(queue.depth, "requests")} waiting now. Waits: ${waitsOf(queue)}` : "");
    put(".dry-queue", dry_run_queue && zone.type === "concurrency" ? `Its waits if enforced, as estimated: ${waitsOf(dry_run_queue)}` : "");
    const unpriced = llm?.unpriced ? `. ${whole(llm.unpriced)} lacked a price` : "";
    put(".metered", llm && `${inUnit(llm.charged, zone.unit)} charged since ${dated(zone.since)}. Calls: ${counts(llm.calls)}${unpriced}`);
    put(".warnings", zone.warn && `Warns at ${zone.warn.shares.map((it) => `${it}%`).join(", ")} of the limit: ${inUnit(zone.warn.warnings, "warnings")} so far.`);
    put(".live", `${whole(keys.live)} of ${whole(keys.capacity)} keys${zone.store ? " on this node" : ""}` +
      (keys.forgotten ? ` · ${whole(keys.forgotten)} forgotten` : ""));
    within(card.node, ".fills").replaceChildren(...fillBars(figures.health, name));
    drawFindings(within(card.node, ".trouble"), findingsFor(figures.health, name));
    card.samples = drawTraffic(card.node, zone, card.samples);
    card.most.draw(callerRows(zone, most_refused));
    // Where all of them are refused now, one list says it.
    const recent = most_refused.filter((it) => it.seconds_ago < RECENT);
    card.now.draw(callerRows(zone, recent.length < most_refused.length ? recent : []));
    within(card.node, ".shared").hidden = !shared_id;
    within(card.node, ".shared button").onclick = () => choose({ zone: name, label: "everyone", id: shared_id ?? "" });
  });
  arrangeZones(figures);
}
