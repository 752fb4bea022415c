
const PAGE = 25; // rows, as in status/overview.py
const TYPING = 250; // milliseconds without a keystroke, after which a search is sent

// A table that the server searches, sorts and pages. Each column is its name for sorting, its label, and what makes
// its cell from a row. `onChange` is called when the reader wants other rows.
class List {
  constructor(section, { title, hint, columns, nameOf, onChange }) {
    Object.assign(this, { section, columns, nameOf, onChange });
    this.wanted = { search: "", sort: null, reverse: false, offset: 0, keep: [] };
    section.replaceChildren(byId("list-template").content.cloneNode(true));
    this.part("h3").textContent = this.part("table").ariaLabel = title;

    const search = Object.assign(this.part("input"), { placeholder: hint, ariaLabel: `Search the ${title}` });
    let typing;
    search.addEventListener("input", () => {
      clearTimeout(typing);
      typing = setTimeout(() => this.change({ search: search.value, offset: 0 }), TYPING);
    });
    for (const [sort, label] of columns) {
      const button = element("button", label);
      button.addEventListener("click", () => {
        this.change({ sort, reverse: sort === this.wanted.sort && !this.wanted.reverse, offset: 0 });
      });
      this.part("thead tr").append(element("th", button));
    }
    this.part(".resort").addEventListener("click", () => this.change({}));
    this.part(".previous").addEventListener("click", (click) => this.turn(-PAGE, click));
    this.part(".next").addEventListener("click", (click) => this.turn(PAGE, click));
  }

  part(selector) {
    return this.section.querySelector(selector);
  }

  change(changes) {
    Object.assign(this.wanted, changes, { keep: [] });
    this.onChange();
  }

  turn(rows, { target, detail: clicks }) {
    if (target.ariaDisabled === "true") return;
    this.change({ offset: Math.max(0, this.wanted.offset + rows) });
    // With a mouse, go to the top of the new rows. With a keyboard, stay with the button that has the focus.
    if (!clicks) this.keptInSight = target;
    else if (this.section.getBoundingClientRect().top < 0) this.section.scrollIntoView();
  }

  // Takes a page from the server. Refreshes will ask for the same rows.
  adopt(page) {
    Object.assign(this.wanted, { sort: page.sort, offset: page.offset, keep: page.rows.map(this.nameOf) });
  }

  show({ rows, sort, offset, matching, in_order }) {
    const hadFocus = this.section.contains(document.activeElement);
    const cellsOf = (row) => this.columns.map(([, label, content]) => {
      const cell = element("td", content(row));
      cell.dataset.label = label;
      return cell;
    });
    update(this.part("tbody"), rows.map((row) => element("tr", cellsOf(row))));
    [...this.part("thead tr").cells].forEach((header, n) => {
      header.ariaSort = this.columns[n][0] === sort ? "other" : null;
      header.classList.toggle("reversed", this.wanted.reverse);
    });

    const end = offset + rows.length, none = this.wanted.search ? "Nothing matches." : "There are none.";
    update(this.part(".pager p"), matching ? `${number(offset + 1)}–${number(end)} of ${number(matching)}` : none);
    this.part(".pager").hidden = matching > 0 && matching <= PAGE;
    // A button that is really disabled would lose the focus.
    this.part(".previous").ariaDisabled = offset === 0;
    this.part(".next").ariaDisabled = end >= matching;
    this.part(".resort").hidden = in_order;

    const focused = document.activeElement;
    if (hadFocus && (focused === document.body || focused.closest("[hidden]"))) {
      this.part("th[aria-sort] button").focus({ preventScroll: true });
    }
    if (focused === this.keptInSight) focused.scrollIntoView({ block: "nearest" });
    this.keptInSight = null;
  }
}
