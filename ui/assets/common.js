// What the pages share. Text from the server enters a page only as text nodes.

export const find = (selector) => document.querySelector(selector);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// show puts text in an element, and hides the element if there is none.
export function show(target, text) {
  if (target.textContent !== (text ?? "")) target.textContent = text;
  target.hidden = !text;
}

// call fetches JSON, and posts body if there is one. A refusal is thrown, with the field at fault.
export async function call(path, body, signal) {
  let response;
  try {
    response = await fetch(path, body ? { method: "POST", body: JSON.stringify(body), signal } : { signal });
  } catch (error) {
    throw signal?.aborted ? error : new Error("The server is not answering. Is requant serve still running?");
  }
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.error), { field: answer.field });
  return answer;
}

// poll repeats refresh while the page is in view. It returns a function that starts afresh at once.
export function poll(milliseconds, refresh) {
  let timer, current;
  async function run() {
    clearTimeout(timer);
    current?.abort();
    const { signal } = current = new AbortController();
    try {
      await refresh(signal);
      show(find("#trouble"), "");
    } catch (error) {
      if (signal.aborted) return;
      show(find("#trouble"), error.message);
    }
    if (!document.hidden && !signal.aborted) timer = setTimeout(run, milliseconds);
  }
  document.addEventListener("visibilitychange", () => document.hidden || run());
  run();
  return run;
}

export const jobAddress = ({ id, run }) => `/jobs/${encodeURIComponent(id)}?run=${encodeURIComponent(run)}`;

// The name of each phase as a stage, and what it does.
export const phases = {
  plan: ["Plan", "Fetching the source and planning"],
  convert: ["Convert", "Converting the weights and reading them back"],
  backward: ["Backward pass", "Finding out which outputs the model's predictions depend on"],
  search: ["Search", "Finding the layers that gain most from more bits"],
  weights: ["Compare weights", "Comparing every weight with the source"],
  forward: ["Forward pass", "Comparing the two models' predictions"],
  gradient: ["Gradient check", "Checking gradients"],
  publish: ["Publish", "Publishing"],
  done: ["Finish", "Finishing"],
};

export const short = (value) => String(Number(value.toPrecision(3)));

function scaled(value, units) {
  const power = Math.min(Math.floor(Math.log10(Math.max(Number(short(value)), 1)) / 3), units.length - 1);
  return short(value / 1000 ** power) + units[power];
}

export const size = (bytes) => scaled(bytes, [" B", " kB", " MB", " GB", " TB"]);

export const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds < 90) return `${Math.max(1, Math.round(seconds))} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  return seconds < 48 * 3600 ? `${Math.round(seconds / 360) / 10} h` : `${Math.round(seconds / 86400)} days`;
}

export const secondsSince = (time) => (Date.now() - new Date(time)) / 1000;

export function facts(rows) {
  return element("dl", { className: "facts" },
    ...rows.filter(([, value]) => value).flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
}

export function describePlan(plan, device) {
  const dense = plan.dense?.map(({ count, example, reason }) =>
    element("div", {}, `${plural(count, "tensor")}${count > 1 ? ", such as" : ":"} `, element("code", {}, example), `, which ${reason}`));
  return [
    element("p", { className: "figure" }, element("span", {}, `${size(plan.source_bytes)} → `), size(plan.output_bytes)),
    facts([
      ["Model", `${scaled(plan.parameters, ["", "K", "M", "B", "T"])} parameters in ${plan.source_format}`],
      ["Result", `${plan.to}, ${plan.bits_per_weight.toFixed(2)} bits per weight, ${plural(plan.shards, "shard")}`],
      ["Target", plan.largest_output_bytes && `the search may keep up to half of the weights dense, for at most about ${size(plan.largest_output_bytes)}`],
      ["Stays dense", dense?.length && element("div", {}, ...dense)],
      ["Left out", plan.left_out && `${plan.left_out} of the source's files and tensors`],
      ["Needs", `about ${size(plan.memory_bytes)} of memory and ${size(plan.disk_bytes)} of disk`],
      ["Takes", plan.seconds && device && `about ${duration(plan.seconds)} on ${device}`],
      ["Checks", plan.forward_skipped && `only the weights: ${plan.forward_skipped}`],
    ]),
    ...(plan.notes ?? []).map((note) => element("p", { className: "hint sentence" }, note)),
  ];
}
