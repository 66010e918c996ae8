// The page holds a conversation with the model, and replays how each output was uncovered.
// Every text from the user or the model enters the page through textContent, and so stays text.

const HINT = "Point at a token, or move to it with Tab, to see what it drew on in the source.";
const TIMEOUT_SECONDS = 90;
const STEP_MILLISECONDS = 350;
const MAX_PLAYBACK_MILLISECONDS = 4000; // A long output is replayed with shorter steps.
const MAX_SHOWN_CHANCE = 0.99; // The page never promises that an output is right.
const MAX_HIGHLIGHT = 0.75; // the strength of the colour behind the source's most used segment

let currentTurn = null; // the server's description of the model, with its prompt for the user
let replies = []; // all that was said in this conversation, by both sides
let transcript = []; // the lines on show, each as { speaker, text, className }
let lastModelTurn = null; // the replies and the lines from before the model's last output
let playbackTimer = null;
let taskQueue = Promise.resolve();
let failedTask = null; // It is tried again when the user gives the API key.
let isSending = false;

function byId(id) {
  return document.getElementById(id);
}

function textElement(tag, text, className = "") {
  const element = document.createElement(tag);
  element.textContent = text;
  element.className = className;
  element.dir = "auto";
  return element;
}

function percent(share) {
  return `${Math.round(100 * share)}%`;
}

// Requests to the server.

// Returns the server's answer, or throws an error whose message is meant for the user.
async function post(path, body) {
  const key = byId("key").value.trim();
  const isPrintableAscii = /^[ -~]*$/.test(key);
  if (!isPrintableAscii) {
    throw new Error("The key has a character that no key has, such as a long dash. Type it again.");
  }
  let response;
  let answer;
  try {
    response = await fetch(path, {
      method: "POST",
      headers: key ? { Authorization: `Bearer ${key}` } : {},
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(1000 * TIMEOUT_SECONDS),
    });
    answer = await response.json();
  } catch (error) {
    const timedOut = error.name === "TimeoutError";
    const problem = timedOut ? `gave no answer in ${TIMEOUT_SECONDS} seconds` : "cannot be reached";
    const advice = "See that “bison-jax serve” is running, and try again. Your text is kept.";
    throw new Error(`The server ${problem}. ${advice}`);
  }
  const needsKey = response.status === 401;
  byId("unlock").hidden = !needsKey;
  if (needsKey) {
    byId("key").focus();
    throw new Error(key ? "That key is wrong." : "This server needs its API key.");
  }
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

// The answer has a `source` on the model's turn, a `prompt` on the user's, and neither at the end.
function fetchNextTurn(repliesSoFar) {
  return post("page/turn", { replies: repliesSoFar });
}

// Runs a task once all earlier ones have ended, and shows its error if it fails.
function enqueue(task) {
  taskQueue = taskQueue.then(async () => {
    byId("error").textContent = "";
    byId("status").textContent = "Working. A setting that is new takes some seconds to compile.";
    try {
      await task();
    } catch (error) {
      byId("error").textContent = error.message;
      failedTask = task;
    }
    byId("status").textContent = "";
  });
  return taskQueue;
}

// The conversation.

// Lets the model answer if it is its turn, and then prompts the user.
// `repliesSoFar` go to the server, and `lines` are how the transcript shows them.
async function advanceConversation(repliesSoFar, lines) {
  let turn = await fetchNextTurn(repliesSoFar);
  if (currentTurn === null) describeModel(turn);

  if ("source" in turn) {
    const output = await generateAndShow(turn.source);
    lastModelTurn = { replies: repliesSoFar, lines };
    repliesSoFar = [...repliesSoFar, output];
    turn = await fetchNextTurn(repliesSoFar);
    // A model of pairs ends after every output, which makes none of them a final answer.
    const isFinal = !("prompt" in turn) && turn.columns.length === 0;
    lines = [...lines, modelLine(output, isFinal)];
  }

  // What ended a conversation stays in view until the next one begins.
  showTranscript(lines);
  if (!("prompt" in turn)) {
    repliesSoFar = [];
    turn = await fetchNextTurn(repliesSoFar);
  }
  currentTurn = turn;
  replies = repliesSoFar;
  byId("prompt").textContent = turn.prompt;
  byId("ask").hidden = false;
}

function modelLine(output, isFinal) {
  const classes = ["model"];
  if (!output.trim()) classes.push("empty");
  if (isFinal) classes.push("final");
  return { speaker: "model", text: output, className: classes.join(" ") };
}

function showTranscript(lines) {
  transcript = lines;
  const elements = [];
  for (const { speaker, text, className } of lines) {
    elements.push(textElement("dt", speaker), textElement("dd", text, className));
  }
  byId("said").replaceChildren(...elements);
}

// Fills in the heading, the menus of strategies and the help, once.
function describeModel({ name, task, strategies, strategy, columns, target, edits }) {
  byId("name").textContent = `${name} (${task})`;

  const makeOptions = () => strategies.map((strategyName) => new Option(strategyName));
  byId("first").replaceChildren(...makeOptions());
  byId("second").replaceChildren(new Option("nothing", ""), ...makeOptions());
  if (strategies.includes(strategy)) byId("first").value = strategy;
  byId("one-order").hidden = strategies.length > 1;
  byId("first").parentNode.hidden = strategies.length === 1;
  byId("second").parentNode.hidden = strategies.length === 1;

  let help = "Enter sends, and Shift+Enter starts a new line.";
  if (columns.length > 0) {
    const columnNames = columns.map((column) => `“${column}”`).join(", then ");
    const effect = edits ? "returns it edited" : `writes what it learnt as “${target}”`;
    const whatToType = `Type a text like those under ${columnNames} in the training file.`;
    help = `${whatToType} The model ${effect}. ${help}`;
    const example = edits ? "the ferry leaves at noon" : "ferry, noon";
    byId("reply").placeholder = `For example: ${example}`;
  }
  byId("help").textContent = help;
}

// Takes the sent text out of the box, and offers the next example unless the user has typed on.
function resetReplyBox(sentText) {
  const box = byId("reply");
  const typedSince = box.value.startsWith(sentText) ? box.value.slice(sentText.length) : box.value;
  const example = currentTurn.examples[replies.length] ?? "";
  box.value = typedSince || example;
  box.focus();
}

function restart() {
  enqueue(async () => {
    await advanceConversation([], []);
    lastModelTurn = null;
    byId("result").hidden = true;
    byId("notice").textContent = "";
    byId("template").value = "";
    resetReplyBox(byId("reply").value);
  });
}

async function sendReply() {
  const typed = byId("reply").value;
  const isBlank = !typed.trim();
  if (isSending || (isBlank && !currentTurn.optional)) return;
  isSending = true;
  await enqueue(async () => {
    // A model of pairs reads white space too.
    const text = currentTurn.columns.length > 0 ? typed : typed.trim();
    // The first reply of a conversation clears the transcript of the one before.
    const lines = replies.length > 0 ? [...transcript] : [];
    if (!isBlank) lines.push({ speaker: byId("prompt").textContent, text });
    await advanceConversation([...replies, text], lines);
    resetReplyBox(typed);
  });
  isSending = false;
}

// Takes the model's last turn again, so that the conversation goes on from what is shown.
function regenerate() {
  enqueue(async () => {
    if (lastModelTurn) await advanceConversation(lastModelTurn.replies, lastModelTurn.lines);
  });
}

// The outputs.

// Shows an output for each chosen strategy, and returns the text of the first.
async function generateAndShow(source) {
  const template = byId("template").value.trim() || null;
  const strategies = [byId("first").value, byId("second").value].filter(Boolean);
  const outputs = await Promise.all(
    strategies.map((strategy) => post("page/explain", { source, strategy, template })),
  );
  const [first] = outputs;
  byId("notice").textContent = first.warnings.join(" ");
  byId("source").replaceChildren(...first.source.map(segmentElement));
  const articles = outputs.map((output, index) => outputElement(output, strategies[index]));
  byId("outputs").replaceChildren(...articles);

  // Steps are counted from 0, and a template's tokens have the step -1.
  const steps = outputs.flatMap((output) => output.tokens).map((token) => token.step);
  byId("step").max = Math.max(-1, ...steps) + 1;
  byId("hint").textContent = HINT;
  byId("result").hidden = false;
  if (matchMedia("(prefers-reduced-motion)").matches) showStep(totalSteps());
  else play();
  return first.output;
}

// `positions` are those of the segment's tokens, and index the `shares` of an output token.
function segmentElement([text, positions]) {
  const element = document.createElement("span");
  element.textContent = text;
  element.positions = positions;
  return element;
}

function outputElement({ output, tokens, warnings, finished, p_correct }, strategy) {
  let facts = finished ? "Finished." : "Unfinished.";
  if (p_correct !== null) {
    const chance = percent(Math.min(p_correct, MAX_SHOWN_CHANCE));
    facts += ` Its chance to be exactly right is ${chance}.`;
  }
  const element = byId("output").content.cloneNode(true);
  element.querySelector("h2").textContent = strategy;
  element.querySelector(".slots").append(...tokens.map(slotElement));
  element.querySelector(".text").textContent = output || "(an empty output)";
  element.querySelector(".warnings").textContent = warnings.join(" ");
  element.querySelector(".facts").textContent = facts;
  element.querySelector(".copy").onclick = (event) => copyOutput(event.target);
  return element;
}

// Copies by a selection, since the clipboard's own interface is missing on a plain HTTP address.
function copyOutput(button) {
  showStep(totalSteps());
  getSelection().selectAllChildren(button.parentNode.querySelector(".text"));
  const wasCopied = document.execCommand("copy");
  button.textContent = wasCopied ? "Copied" : "Selected: now copy it";
}

function isFromTemplate(token) {
  return token.step < 0;
}

function slotElement(token) {
  const slot = byId("slot").content.firstElementChild.cloneNode(true);
  const caption = isFromTemplate(token) ? "given" : percent(token.probability);
  slot.token = token;
  slot.querySelector("bdi").textContent = token.label;
  slot.querySelector("small").textContent = caption;
  slot.style.setProperty("--probability", token.probability);
  slot.classList.toggle("given", isFromTemplate(token));
  for (const eventName of ["pointerenter", "focus", "click"]) {
    slot.addEventListener(eventName, () => {
      if (!slot.disabled) highlightSource(slot); // A slot is disabled while it is covered.
    });
  }
  return slot;
}

// Lights each segment of the source by its share in the slot's token.
function highlightSource(slot) {
  const token = slot.token;
  const segments = [...byId("source").children];
  const shares = segments.map((segment) => shareOfSegment(token, segment));
  const topShare = isFromTemplate(token) ? 0 : Math.max(...shares);
  segments.forEach((segment, index) => {
    const strength = topShare > 0 ? (MAX_HIGHLIGHT * shares[index]) / topShare : 0;
    segment.style.setProperty("--share", strength);
    segment.classList.toggle("most", topShare > 0 && shares[index] === topShare);
  });
  for (const other of document.querySelectorAll(".slot")) {
    other.classList.toggle("shown", other === slot);
  }
  const topSegment = segments[shares.indexOf(topShare)];
  byId("hint").textContent = describeToken(token, topSegment, topShare);
}

function shareOfSegment(token, segment) {
  let share = 0;
  for (const position of segment.positions) share += token.shares[position] ?? 0;
  return share;
}

function describeToken(token, topSegment, topShare) {
  if (isFromTemplate(token)) return `“${token.label}” is the template's.`;
  let description = `“${token.label}” was uncovered in step ${token.step + 1}. `;
  if (topShare > 0) {
    const relation = token.copied ? "It was copied from" : "In the source it attended most to";
    description += `${relation} “${topSegment.textContent.trim()}” (${percent(topShare)}).`;
  }
  return description;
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
    output.querySelector(".text").classList.toggle("pending", hasCoveredSlot);
  }
}

function play(stepsTaken = 0) {
  showStep(stepsTaken);
  if (stepsTaken < totalSteps()) {
    const pause = Math.min(STEP_MILLISECONDS, MAX_PLAYBACK_MILLISECONDS / totalSteps());
    playbackTimer = setTimeout(() => play(stepsTaken + 1), pause);
  }
}

// The controls.

// Returns a handler that runs the action in place of the browser's own, such as loading a page.
function insteadOfDefault(action) {
  return (event) => {
    event.preventDefault();
    action();
  };
}

byId("restart").onclick = restart;
byId("unlock").onsubmit = insteadOfDefault(() => enqueue(failedTask));
byId("ask").onsubmit = insteadOfDefault(sendReply);
byId("send").onclick = (event) => {
  // The second click of a double click must not answer the next prompt.
  const clickCount = event.detail;
  if (clickCount > 1) event.preventDefault();
};
byId("reply").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    sendReply();
  }
};
byId("options").onsubmit = insteadOfDefault(regenerate);
byId("first").onchange = regenerate;
byId("second").onchange = regenerate;
byId("step").oninput = () => showStep(Number(byId("step").value));
byId("play").onclick = () => play();

restart();
