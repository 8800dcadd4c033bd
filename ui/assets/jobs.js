import { call, duration, element, facts, find, jobAddress, phases, poll, secondsSince, short } from "./common.js";

const filter = find("#filter");
const body = find(".jobs tbody");
const ticked = new Set();
// cursors holds the way to each page so far, so that Newer can go back.
let cursors = [""];
let next, typing;

const keyOf = (job) => `${job.id}@${job.run}`;

function tickBox(job, name) {
  const box = element("input", { type: "checkbox", ariaLabel: `Compare ${name}`, checked: ticked.has(keyOf(job)) });
  box.addEventListener("change", () => {
    ticked[box.checked ? "add" : "delete"](keyOf(job));
    find("#compare").disabled = ticked.size !== 2;
    find("#compare").textContent = ticked.size === 2 ? "Compare these two" : "Tick two to compare";
  });
  return box;
}

const brief = (text) => element("span", { className: "brief", title: text }, text);

function outcome({ state, progress, verdict }) {
  if (progress?.waiting) return [element("span", { title: progress.waiting }, "Waiting for a worker")];
  if (progress) {
    const stage = phases[progress.phase]?.[0] ?? progress.phase;
    if (!progress.total) return [stage];
    return [`${stage}, ${Math.floor(100 * progress.done / progress.total)}%`, element("progress", { max: progress.total, value: progress.done, ariaLabel: stage })];
  }
  if (verdict?.failures) return [brief(verdict.failures[0])];
  if (verdict) return [verdict.kl_mean === undefined ? "Weights checked" : `KL ${short(verdict.kl_mean)}`];
  return state === "running" ? ["No word from a worker yet"] : [];
}

function makeRow(job) {
  const { source, output, candidate, to } = job.request ?? {};
  const target = String(output ?? candidate ?? job.id);
  const name = target.split("/").pop();
  const row = element("tr", {},
    element("td", {}, job.verdict && tickBox(job, name)),
    element("td", {}, element("a", { href: jobAddress(job), title: target }, name), element("div", { className: "hint" }, source && `from ${source}`)),
    element("td", {}, job.kind === "Validate" ? "validation" : to),
    element("td", {}, element("span", { className: `badge ${job.state}` }, job.state === "stopped" ? "did not pass" : job.state)),
    element("td", {}, ...outcome(job)),
    element("td", { className: "numeric muted", title: new Date(job.started).toLocaleString() }));
  row.dataset.version = versionOf(job);
  // The list does not hold a failure's cause. If this fails too, the job's page says why.
  if (job.state === "failed") call(`/api${jobAddress(job)}`).then(({ failure }) => row.cells[4].append(brief(failure.message)), () => {});
  return row;
}

const versionOf = (job) => `${keyOf(job)} ${job.state} ${Boolean(job.request)}`;

// drawRows leaves unchanged rows in place, so that they keep the keyboard's focus.
function drawRows(jobs) {
  const versions = new Set(jobs.map(versionOf));
  for (const row of [...body.rows]) if (!versions.has(row.dataset.version)) row.remove();
  jobs.forEach((job, index) => {
    const row = [...body.rows].find((drawn) => drawn.dataset.version === versionOf(job)) ?? makeRow(job);
    if (body.rows[index] !== row) body.insertBefore(row, body.rows[index] ?? null);
    // A busy worker may miss a turn, and its last word then stands.
    if (job.progress) row.cells[4].replaceChildren(...outcome(job));
    row.cells[5].textContent = `${duration(secondsSince(job.started))} ago`;
  });
}

function drawWorkers(workers) {
  find("#workers").replaceChildren(workers.length
    ? facts(workers.map((worker) => [worker.process, worker.devices.join(", ") || "unknown devices"]))
    : element("p", {}, "No worker is polling, so jobs will wait. Start one with ", element("code", {}, "requant worker --allow FOLDER"), "."));
}

const chosenFilter = () => new URLSearchParams([...new FormData(filter)].filter(([, value]) => value));

for (const control of filter.elements) control.value = new URLSearchParams(location.search).get(control.name) ?? "";

const refresh = poll(2000, async (signal) => {
  const query = chosenFilter();
  const [page, { workers }] = await Promise.all([call(`/api/jobs?${query}&next=${cursors.at(-1)}`, null, signal), call("/api/workers", null, signal)]);
  next = page.next;
  find("#list").hidden = !page.jobs.length && !query.size && cursors.length === 1;
  find("#first").hidden = !find("#list").hidden;
  drawRows(page.jobs);
  drawWorkers(workers);
  find(".pager output").textContent = page.jobs.length ? `Page ${cursors.length}` : next ? "No match so far. Older searches further back." : "No job matches.";
  find("#newer").disabled = cursors.length === 1;
  find("#older").disabled = !next;
});

function turnTo(pages) {
  cursors = pages;
  next = undefined;
  refresh();
}

filter.addEventListener("input", () => {
  history.replaceState(null, "", `/?${chosenFilter()}`);
  clearTimeout(typing);
  typing = setTimeout(turnTo, 150, [""]);
});
filter.addEventListener("submit", (event) => event.preventDefault());
find("#older").addEventListener("click", () => next && turnTo([...cursors, next]));
find("#newer").addEventListener("click", () => cursors.length > 1 && turnTo(cursors.slice(0, -1)));
find("#compare").addEventListener("click", () => {
  const [a, b] = ticked;
  location.assign(`/compare?${new URLSearchParams({ a, b })}`);
});
