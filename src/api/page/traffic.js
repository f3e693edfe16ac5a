// A zone's requests in the last minute, as figures and a chart.

const CHART_SECONDS = 60;

/** Those that a dry run has delayed, and that its queue would have refused in the end. @type {(zone: Zone) => number} */
const lateRefusals = ({ dry_run_queue: queue }) => queue ? queue.waits.timed_out + queue.waits.displaced : 0;

/** A queue's dry run knows a request's fate only as that ends. @type {(zone: Zone) => number} */
const wouldDelay = (zone) => zone.type === "concurrency" ? zone.dry_run_queue?.waits.served ?? 0 : zone.requests.delayed_dry_run;

/** @type {{style: string, name: string, total: (zone: Zone) => number, isUsual: (zone: Zone) => boolean}[]} */
const SERIES = [
  { style: "passed", name: "Passed", total: ({ requests: n }) => n.passed + n.delayed + n.delayed_dry_run, isUsual: () => true },
  { style: "delayed", name: "Of those, delayed", total: (zone) => zone.requests.delayed, isUsual: (zone) => zone.queue !== null && zone.enforced },
  { style: "refused", name: "Refused", total: (zone) => zone.requests.rejected, isUsual: (zone) => zone.enforced },
  { style: "held-up", name: "Would delay", total: wouldDelay, isUsual: (zone) => zone.dry_run_queue !== null },
  { style: "trial", name: "Would refuse", total: (zone) => zone.requests.rejected_dry_run + lateRefusals(zone), isUsual: (zone) => zone.dry_run },
];

/** @type {(tag: string, attributes: Record<string, string>, ...children: Node[]) => Element} */
const shape = (tag, attributes, ...children) => {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
  node.append(...children);
  return node;
};

/** Gives the samples to keep. @type {(card: HTMLElement, zone: Zone, earlier: Sample[]) => Sample[]} */
const drawTraffic = (card, zone, earlier) => {
  const now = { time: performance.now() / 1000, totals: SERIES.map((series) => series.total(zone)) };
  const samples = [...earlier.filter((sample) => now.time - sample.time <= CHART_SECONDS + 1), now];
  const points = samples.slice(1).map(({ time, totals }, before) => ({
    x: CHART_SECONDS - (now.time - time),
    // A restart sets the totals back.
    rates: totals.map((total, i) => Math.max(0, total - samples[before].totals[i]) / (time - samples[before].time)),
  }));
  const peak = Math.max(0, ...points.flatMap((point) => point.rates));
  const lines = SERIES.flatMap(({ style }, i) => {
    if (!points.some((point) => point.rates[i] > 0)) return [];
    const d = `M${points.map((point) => `${point.x},${98 - 94 * point.rates[i] / peak}`).join("L")}`;
    return shape("g", { class: style }, shape("path", { class: "area", d: `${d}V100H${points[0].x}Z` }), shape("path", { d }));
  });
  const figures = SERIES.flatMap(({ style, name, isUsual }, i) => {
    if (!isUsual(zone) && now.totals[i] === 0) return [];
    const latest = points.at(-1)?.rates[i];
    const rate = element("b", latest ? style : "idle", latest === undefined ? "–" : `${brief(latest)}/s`);
    const total = element("small", `${style}-total`, `${whole(now.totals[i])} in all`);
    return element("div", "", element("dt", "", name), element("dd", "", rate, total));
  });
  within(card, "dl").replaceChildren(...figures);
  within(card, "svg").replaceChildren(...lines);
  within(card, "svg").ariaLabel = `Requests a second in the last minute, at most ${brief(peak)}`;
  setText(within(card, ".peak"), `peak ${brief(peak)} requests/s`);
  return samples;
};
