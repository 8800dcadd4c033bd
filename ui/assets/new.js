import { call, describePlan, element, find, jobAddress, show } from "./common.js";

const form = find("#job");
const fields = [...form.querySelectorAll("[data-key]")];
const controlOf = (field) => form.elements[field.dataset.key];
const inUse = (field) => !field.closest("[hidden]");
const note = (text) => element("p", { className: "muted" }, text);
let planning, timer;

// isOn reports whether a control's value, or else its default, asks for anything.
function isOn(control) {
  if (control.type === "checkbox") return control.checked;
  return !["none", "0"].includes(control.value.trim() || control.placeholder);
}

// showApplicable shows the fields that the kind of job and its target take, then those that calibration adds.
function showApplicable() {
  const chosen = form.elements.kind.value === "validate" ? ["validate"] : ["convert", form.elements.to.value];
  for (const part of form.querySelectorAll("[data-for]")) {
    part.hidden = !part.dataset.for.split(" ").some((name) => chosen.includes(name));
  }
  const calibrates = fields.some((field) => field.matches(".starts-calibration") && inUse(field) && isOn(controlOf(field)));
  for (const field of form.querySelectorAll(".needs-calibration")) field.hidden ||= !calibrates;
}

function fill(values) {
  if (values.candidate) form.elements.kind.value = "validate";
  for (const field of fields) {
    const [control, value] = [controlOf(field), values[field.dataset.key]];
    if (value === undefined) continue;
    if (control.type === "checkbox") control.checked = value;
    else control.value = Array.isArray(value) ? value.join("\n") : value;
  }
}

// read returns the request, or throws a refusal. What is left empty takes the server's default.
function read() {
  const request = form.elements.kind.value === "validate" ? { candidate: "" } : {};
  for (const field of fields.filter(inUse)) {
    const [key, control] = [field.dataset.key, controlOf(field)];
    const text = control.value.trim();
    if (control.type === "checkbox") {
      if (control.checked !== control.defaultChecked) request[key] = control.checked;
    } else if (text && field.matches(".number")) {
      request[key] = Number(text);
      if (!Number.isFinite(request[key])) throw Object.assign(new Error("This must be a number, such as 8 or 0.05."), { field: key });
    } else if (text) {
      request[key] = field.matches(".lines") ? text.split(/\s*\n\s*/) : text;
    }
  }
  return request;
}

// showRefusals puts each beside its field, and returns those that belong to none.
function showRefusals(refusals) {
  const homeless = new Set(refusals);
  for (const field of fields) {
    const refusal = refusals.find((each) => each.field === field.dataset.key && inUse(field));
    field.querySelector(".refusal").textContent = refusal?.error ?? "";
    field.querySelector("input, select, textarea").ariaInvalid = refusal ? "true" : null;
    if (homeless.delete(refusal) && field.closest("details")) field.closest("details").open = true;
  }
  return [...homeless];
}

function draw({ command, plan, skipped, hub, refusals = [] }) {
  const parts = showRefusals(refusals).map(({ error }) => element("p", { className: "refusal" }, error));
  if (plan) parts.push(...describePlan(plan, plan.device));
  if (skipped) parts.push(note(skipped));
  if (!parts.length) parts.push(note("Correct the marked field to see the plan."));
  find("#plan").replaceChildren(...parts);
  find("#plan").ariaBusy = false;
  find("#hub").hidden = !hub;
  find("#equivalent").hidden = !command;
  show(find("#command"), command);
}

const refused = (error) => ({ refusals: [{ field: error.field, error: error.message }] });

// plan returns what it drew, or nothing if a later plan has taken its place.
async function plan(hub) {
  clearTimeout(timer);
  planning?.abort();
  const { signal } = planning = new AbortController();
  find("#plan").ariaBusy = true;
  let forecast;
  try {
    const request = read();
    forecast = request.source && request.candidate !== ""
      ? await call(`/api/plan?hub=${hub}`, request, signal)
      : { skipped: "Fill in the form, and this shows what the job would do. Nothing is written until you start it." };
  } catch (error) {
    if (signal.aborted) return undefined;
    forecast = refused(error);
  }
  draw(forecast);
  return forecast;
}

async function start() {
  const forecast = await plan(false);
  if (!forecast) return;
  try {
    if (!forecast.refusals?.length) return location.assign(jobAddress(await call("/api/jobs", read())));
  } catch (error) {
    draw({ ...forecast, ...refused(error) });
  }
  form.querySelector("[aria-invalid]")?.focus();
}

form.addEventListener("input", () => {
  showApplicable();
  clearTimeout(timer);
  timer = setTimeout(plan, 400, false);
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  start();
});
find("#hub").addEventListener("click", () => {
  find("#hub").hidden = true;
  find("#plan").replaceChildren(note("Asking the Hub."));
  plan(true);
});

fill(JSON.parse(find("#values").textContent) ?? {});
showApplicable();
plan(false);
