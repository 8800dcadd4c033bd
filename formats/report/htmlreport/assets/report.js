const pageSize = 15;

function showTensors(section) {
  const columns = JSON.parse(section.querySelector("script").textContent);
  const search = section.querySelector("input");
  const headings = [...section.querySelectorAll("[data-column]")];
  const steps = section.querySelectorAll("[data-step]");
  const whole = new Intl.NumberFormat("en").format;
  const short = (value) => value === null ? "not finite" : String(Number(value.toPrecision(3)));
  const formats = { elements: whole, bytes: whole, largest: short, relative: (value) => value === null ? short(value) : short(100 * value) + "%" };
  const texts = columns.name.map((name, row) => `${name} ${columns.from[row]} ${columns.to[row]}`.toLowerCase());
  const rows = [...columns.name.keys()];
  let matches = rows;
  let page = 0;

  function draw() {
    const shown = matches.slice(page * pageSize, (page + 1) * pageSize);
    const body = section.querySelector("tbody");
    body.replaceChildren();
    for (const row of shown) {
      const line = body.insertRow();
      for (const heading of headings) {
        const cell = line.insertCell();
        cell.className = heading.parentElement.className;
        cell.textContent = (formats[heading.dataset.column] ?? String)(columns[heading.dataset.column][row]);
      }
    }
    const end = page * pageSize + shown.length;
    section.querySelector("output").textContent = shown.length
      ? `${whole(page * pageSize + 1)}–${whole(end)} of ${whole(matches.length)}` : "No tensor matches.";
    steps[0].disabled = page === 0;
    steps[1].disabled = end === matches.length;
  }

  function filter() {
    const words = search.value.toLowerCase().split(/\s+/);
    matches = rows.filter((row) => words.every((word) => texts[row].includes(word)));
    page = 0;
    draw();
  }

  function sortBy(heading) {
    const column = heading.dataset.column;
    const current = heading.parentElement.ariaSort;
    const descending = current ? current === "ascending" : column in formats;
    for (const other of headings) other.parentElement.ariaSort = null;
    heading.parentElement.ariaSort = descending ? "descending" : "ascending";
    // Padded numbers put layer 2 before layer 10, and sort far faster than a collator.
    const keys = columns[column].map((value) =>
      column in formats ? value ?? Infinity : value.replace(/\d+/g, (digits) => digits.padStart(8, "0")));
    rows.sort((a, b) => (keys[a] < keys[b] ? -1 : keys[a] > keys[b] ? 1 : 0) * (descending ? -1 : 1));
    filter();
  }

  search.addEventListener("input", filter);
  for (const heading of headings) heading.addEventListener("click", () => sortBy(heading));
  for (const step of steps) {
    step.addEventListener("click", () => {
      page += Number(step.dataset.step);
      draw();
    });
  }
  sortBy(headings.find((heading) => heading.dataset.column === "relative"));
}

for (const section of document.querySelectorAll("#tensors")) showTensors(section);

for (const table of document.querySelectorAll(".heat")) {
  table.addEventListener("pointerover", ({ target }) => {
    if (target.tagName !== "TD") return;
    const layer = table.rows[0].cells[target.cellIndex].textContent;
    target.title = `${target.parentElement.cells[0].textContent}, layer ${layer}: ${target.textContent || "0"}`;
  });
}

for (const button of document.querySelectorAll("[data-copy]")) {
  button.addEventListener("click", async () => {
    const code = button.closest(".snippet").querySelector("pre");
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected";
    }
    setTimeout(() => { button.textContent = "Copy"; }, 1500);
  });
}
