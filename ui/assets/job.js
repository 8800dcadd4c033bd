import { call, describePlan, duration, element, find, phases, plural, poll, secondsSince, show, size } from "./common.js";

const { api, query, kind } = find("#job").dataset;
const unitStates = { ".": "waiting", r: "active", d: "done", k: "reused" };
// samples holds the recent progress of the current phase.
let samples = [];

const isCalibrating = ({ phase, sequential = [] }) => phase === "convert" && sequential.includes(true);

function drawStages(job) {
  const { request } = job;
  const phase = job.phase === "backward" ? "convert" : job.phase;
  const checks = request?.validate === "weights" ? [] : ["forward", "gradient"];
  const search = request?.target_kl || request?.target_size ? ["search"] : [];
  const stages = kind === "Validate" ? ["plan", "weights", ...checks] : ["plan", "convert", ...search, ...checks, "publish"];
  const order = Object.keys(phases);
  find("#stages").replaceChildren(...stages.map((stage) => element("li", {
    className: order.indexOf(stage) < order.indexOf(phase) ? "past" : "",
    ariaCurrent: stage === phase ? "step" : null,
  }, phases[stage][0])));
  show(find("#doing"), isCalibrating(job) ? "Calibrating and quantizing, a layer to a shard" : phases[job.phase]?.[1] ?? "Waiting to start");
}

function drawProgress(job) {
  const { phase, done, total, started, sequential } = job;
  const rateSeconds = isCalibrating(job) ? 600 : 30;
  const now = performance.now() / 1000;
  // A retry can take progress back, which starts the measurement again.
  samples = samples.filter((sample) => sample.phase === phase && sample.done <= done && now - sample.time < rateSeconds);
  samples.push({ phase, done, time: now });
  const rate = (done - samples[0].done) / (now - samples[0].time);
  const parts = [];
  if (total) {
    Object.assign(find("progress"), { max: total, value: done });
    parts.push(`${Math.floor(100 * done / total)}%`);
    if (rate > 0 && isCalibrating(job)) parts.push(`${duration(total / sequential.filter(Boolean).length / rate)} a layer`);
    else if (rate > 0 && ["plan", "convert", "weights"].includes(phase)) parts.push(`${size(rate)}/s`);
    if (rate > 0) parts.push(`about ${duration((total - done) / rate)} left in this stage`);
  } else {
    find("progress").removeAttribute("value");
  }
  find("#rate").textContent = [...parts, `${duration(secondsSince(started))} so far`].join(" · ");
}

function drawUnits({ units = "", sizes }) {
  const summary = `${units.replace(/[^dk]/g, "").length} of ${plural(units.length, "shard")} done`;
  find("#units").hidden = !units;
  find("#units h3").textContent = find(".cells").ariaLabel = summary;
  find(".cells").replaceChildren(...[...units].map((state, index) =>
    element("i", { className: unitStates[state], title: `shard ${index + 1}: ${size(sizes[index])}, ${unitStates[state]}` })));
}

const steps = {
  Plan: "Planning", Locate: "Fetching the checkpoints", CopyFiles: "Copying the tokenizer and other files", DescribeDevice: "Looking for a GPU",
  Search: "The search", CompareWeights: "Comparing the weights", CompareForward: "The forward pass", CheckGradient: "The gradient check", Judge: "Writing the report", Publish: "Publishing",
};

function drawRetries({ retries = [] }) {
  find("#retries").hidden = !retries.length;
  find("#retries ul").replaceChildren(...retries.map(({ step, attempt, cause }) =>
    element("li", { className: "sentence" }, `${steps[step] ?? step} is on attempt ${attempt}. The last one ended because: ${cause}`)));
}

poll(750, async (signal) => {
  const job = await call(api + query, null, signal);
  if (job.state !== "running") return location.reload();
  show(find("#waiting"), job.waiting);
  // A busy worker may miss a turn, and its last word then stands.
  if (!job.phase && samples.at(-1)?.phase) return;
  show(find("#chosen"), job.chosen);
  drawStages(job);
  drawProgress(job);
  drawUnits(job);
  drawRetries(job);
  if (job.plan && find("#planned").hidden) {
    find("#planned div").replaceChildren(...describePlan(job.plan, job.device?.name));
    find("#planned").hidden = false;
  }
});

find("#cancel").addEventListener("click", () => find("#confirm").showModal());
find("#confirm .danger").addEventListener("click", async () => {
  Object.assign(find("#cancel"), { disabled: true, textContent: "Cancelling…" });
  try {
    await call(`${api}/cancel${query}`, {});
  } catch (error) {
    Object.assign(find("#cancel"), { disabled: false, textContent: "Cancel job" });
    show(find("#trouble"), error.message);
  }
});
