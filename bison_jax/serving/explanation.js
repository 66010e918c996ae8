// Shows an output's tokens, replays how they were uncovered, and lights their origins in the source.
import { byId, element, percent } from "./common.mjs";

const HINT = "Point at a token, or move to it with Tab, to see what it drew on in the source.";
const STEP_MILLISECONDS = 350;
const MAX_PLAYBACK_MILLISECONDS = 4000; // A long output is replayed with shorter steps.
const MAX_HIGHLIGHT = 0.75; // the strength of the colour behind the source's most used segment

let playbackTimer = null;

// Each output has its `strategy`, its `tokens`, the source's `segments`, a `card` or null, and a
// function `originOf` that promises a token's { copied, shares }, or null if that is not known.
export function showExplanation(outputs) {
  byId("source").replaceChildren(...outputs[0].segments.map(segmentElement));
  byId("outputs").replaceChildren(...outputs.map(outputElement));

  // Steps are counted from 0, and a template's tokens have the step -1.
  const tokens = outputs.flatMap((output) => output.tokens);
  byId("step").max = tokens.reduce((last, token) => Math.max(last, token.step), -1) + 1;
  byId("hint").textContent = HINT;
  byId("explanation").hidden = tokens.length === 0;
  if (matchMedia("(prefers-reduced-motion)").matches) showStep(totalSteps());
  else play();
}

export function hideExplanation() {
  clearTimeout(playbackTimer);
  byId("explanation").hidden = true;
}

// `positions` are those of the segment's tokens in its piece, and index an origin's `shares`.
function segmentElement({ text, piece, positions }) {
  return Object.assign(element("span", "segment", text), { piece, positions });
}

function outputElement({ strategy, tokens, originOf, card }) {
  const lines = [element("div", "slot-line")];
  for (const token of tokens) {
    lines.at(-1).append(slotElement(token, originOf));
    if (token.ends_line) lines.push(element("div", "slot-line"));
  }
  const slots = element("div", "slots", ...lines);
  slots.classList.toggle("letters", tokens.every((token) => token.label.length === 1));
  slots.dir = "auto";
  return element("article", "", element("h2", "", strategy), slots, card ?? "");
}

function isFromTemplate(token) {
  return token.step < 0;
}

function slotElement(token, originOf) {
  const caption = isFromTemplate(token) ? "given" : percent(token.probability);
  const slot = element("button", "slot", element("bdi", "", token.label), element("small", "", caption));
  slot.type = "button";
  slot.token = token;
  slot.style.setProperty("--probability", token.probability);
  slot.classList.toggle("line-end", token.ends_line);
  slot.classList.toggle("given", isFromTemplate(token));
  for (const eventName of ["pointerenter", "focus", "click"]) {
    slot.addEventListener(eventName, () => {
      if (!slot.disabled) selectSlot(slot, originOf); // A slot is disabled while it is covered.
    });
  }
  return slot;
}

// The origins.

async function selectSlot(slot, originOf) {
  const token = slot.token;
  document.querySelector(".slot.shown")?.classList.remove("shown");
  slot.classList.add("shown");
  highlightOrigin(token, null);
  if (isFromTemplate(token)) return;
  byId("hint").append(" Looking for its origin…");
  const isStillSelected = () => slot.isConnected && slot.classList.contains("shown");
  try {
    const origin = await originOf(token);
    if (isStillSelected()) highlightOrigin(token, origin);
  } catch (error) {
    if (isStillSelected()) byId("hint").textContent = error.message;
  }
}

// Lights each segment of the token's piece by its share in the token.
function highlightOrigin(token, origin) {
  for (const segment of document.querySelectorAll(".segment[style]")) {
    segment.removeAttribute("style");
    segment.classList.remove("most");
  }
  byId("hint").textContent = isFromTemplate(token)
    ? `“${token.label}” is the template's.`
    : `“${token.label}” was uncovered in step ${token.step + 1}.`;
  if (!origin) return;

  const segments = [...document.querySelectorAll(".segment")].filter(({ piece }) => piece === token.piece);
  const shares = segments.map((segment) => shareOfSegment(origin, segment));
  const topShare = Math.max(...shares);
  if (topShare <= 0) return;
  segments.forEach((segment, index) => {
    segment.style.setProperty("--share", (MAX_HIGHLIGHT * shares[index]) / topShare);
  });
  const topSegment = segments[shares.indexOf(topShare)];
  topSegment.classList.add("most");
  byId("source").scrollTop = topSegment.offsetTop - byId("source").clientHeight / 2;
  const relation = origin.copied ? "It was copied from" : "In the source it attended most to";
  byId("hint").append(` ${relation} “${topSegment.textContent.trim()}” (${percent(topShare)}).`);
}

function shareOfSegment(origin, segment) {
  let share = 0;
  for (const position of segment.positions) share += origin.shares[position] ?? 0;
  return share;
}

// The replay of the uncovering.

function totalSteps() {
  return Number(byId("step").max);
}

// Shows the outputs as they were after this many steps, and stops a replay that is under way.
function showStep(stepsTaken) {
  clearTimeout(playbackTimer);
  byId("step").value = stepsTaken;
  byId("count").textContent = `step ${stepsTaken} of ${totalSteps()}`;
  for (const slot of document.querySelectorAll(".slot")) {
    slot.disabled = slot.token.step >= stepsTaken;
    slot.classList.toggle("new", slot.token.step === stepsTaken - 1);
  }
  for (const output of byId("outputs").children) {
    const hasCoveredSlot = output.querySelector(":disabled") !== null;
    output.classList.toggle("pending", hasCoveredSlot);
  }
}

function play(stepsTaken = 0) {
  showStep(stepsTaken);
  if (stepsTaken < totalSteps()) {
    const pause = Math.min(STEP_MILLISECONDS, MAX_PLAYBACK_MILLISECONDS / totalSteps());
    playbackTimer = setTimeout(() => play(stepsTaken + 1), pause);
  }
}

byId("step").oninput = () => showStep(Number(byId("step").value));
byId("play").onclick = () => play();
