// Building the page. Strings become text nodes: its policy forbids every way to parse one as markup.

const ROWS_AT_FIRST = 5;

/** @type {(id: string) => HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @type {(parent: ParentNode, selector: string) => HTMLElement} */
const within = (parent, selector) => /** @type {HTMLElement} */ (parent.querySelector(selector));

/** @type {(tag: string, className: string, ...children: (Node | string)[]) => HTMLElement} */
const element = (tag, className, ...children) => {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
};

/** @type {(className: string, text: string, onclick: () => void) => HTMLElement} */
const button = (className, text, onclick) => Object.assign(element("button", className, text), { onclick });

/** A screen reader reads out every change. @type {(node: HTMLElement, text: string) => void} */
const setText = (node, text) => {
  if (node.textContent !== text) node.textContent = text;
  node.hidden = !text;
};

/** A table of keys to choose from. Its rows stay in place under the pointer or focus, so that a click hits the one that was meant. */
class KeyTable {
  /** @type {Row[]} */
  rows = [];
  /** @type {Map<string, HTMLElement>} */
  shown = new Map();
  isWhole = false;
  body = element("tbody", "");
  held = element("span", "muted held");
  more = button("link more", "", () => {
    this.isWhole = !this.isWhole;
    this.draw(this.rows, true);
  });
  /** A finger leaves its row hovered. */
  release = button("link release", "Show them", () => this.draw(this.rows, true));

  /** @param {string[]} headings */
  constructor(headings) {
    const head = element("thead", "", element("tr", "", ...headings.map((text) => element("th", "", text))));
    this.node = element("div", "", element("table", "", head, this.body), element("p", "between", this.more, this.held, this.release));
  }

  /** @param {Row[]} rows */
  draw(rows, mustMove = false) {
    const name = (/** @type {Row} */ { key }) => `${key.zone}/${key.id}`;
    const isHeld = !mustMove && this.body.matches(":hover, :has(:focus-visible)");
    const wanted = rows.slice(0, this.isWhole ? undefined : ROWS_AT_FIRST);
    if (!isHeld && wanted.map(name).join() !== [...this.shown.keys()].join()) {
      const start = (/** @type {Row} */ { key }) =>
        element("tr", "", element("th", "", button("link label", nameOf(key), () => choose(key)), element("small", "")));
      this.shown = new Map(wanted.map((row) => [name(row), start(row)]));
      this.body.replaceChildren(...this.shown.values());
    }
    for (const row of rows) {
      const node = this.shown.get(name(row));
      if (!node) continue;
      setText(within(node, "small"), row.detail ?? "");
      row.cells.forEach((text, index) => {
        (node.children[index + 1] ?? node.appendChild(element("td", ""))).textContent = text;
      });
    }
    this.rows = rows;
    this.node.hidden = this.shown.size === 0;
    const newcomers = wanted.filter((row) => !this.shown.has(name(row))).length;
    const waiting = newcomers ? `${whole(newcomers)} new ${newcomers === 1 ? "one waits" : "ones wait"}` : "newcomers wait";
    setText(this.held, isHeld ? `Held while you are on this list: ${waiting}.` : "");
    this.release.hidden = newcomers === 0;
    setText(this.more, rows.length <= ROWS_AT_FIRST ? "" : this.isWhole ? "Show fewer" : `Show all ${rows.length}`);
  }
}
