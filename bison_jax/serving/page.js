// Every text from the user or the model enters the page through textContent, and so stays text.

const $ = (id) => document.getElementById(id);
const HINT = "Point at a token, or move to it with Tab, to see what it drew on in the source.";
const STEP_MILLISECONDS = 350;

const PATIENCE_SECONDS = 90;

let about = null; // the model, and what it asks for next
let replies = []; // all that was said in this conversation, by both sides
let latest = null; // the model's last turn: its source, and the conversation before it
let player = null;
let queue = Promise.resolve();
let isSending = false;
let refused = null; // the work that the key is needed for

async function post(path, body) {
  const key = $("key").value.trim();
  if (/[^ -~]/.test(key)) {
    throw new Error("The key has a character that no key has, such as a long dash. Type it again.");
  }
  let response, answer;
  try {
    response = await fetch(path, {
      method: "POST",
      headers: key ? { Authorization: `Bearer ${key}` } : {},
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(1000 * PATIENCE_SECONDS),
    });
    answer = await response.json();
  } catch (error) {
    const what = error.name === "TimeoutError" ? `gave no answer in ${PATIENCE_SECONDS} seconds` : "cannot be reached";
    throw new Error(`The server ${what}. See that “bison-jax serve” is running, and try again. Your text is kept.`);
  }
  $("unlock").hidden = response.status !== 401;
  if (response.status === 401) {
    $("key").focus();
    throw new Error(key ? "That key is wrong." : "This server needs its API key.");
  }
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

// Each piece of work waits for the one before it, and has its error shown.
const inTurn = (work) =>
  (queue = queue.then(async () => {
    $("error").textContent = "";
    $("status").textContent = "Working. A setting that is new takes some seconds to compile.";
    try {
      await work();
    } catch (error) {
      $("error").textContent = error.message;
      refused = work;
    }
    $("status").textContent = "";
  }));

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className, dir: "auto" });
}

// Lets the model answer if it is its turn, and then prompts the user. `kept` are the earlier lines.
async function converse(said, kept, added) {
  let turn = await post("page/turn", { replies: said });
  if (!about) describe(turn);
  if ("source" in turn) {
    const output = await write(turn.source);
    latest = { source: turn.source, said, lines: [...kept, ...added] };
    turn = await post("page/turn", { replies: (said = [...said, output]) });
    const isFinal = !("prompt" in turn) && !turn.columns.length;
    added = [...added, ["model", output, `model ${output.trim() ? "" : "empty"} ${isFinal ? "final" : ""}`]];
  }
  // What ended a conversation stays in view until the next one begins.
  $("said").lines = [...kept, ...added];
  $("said").replaceChildren(
    ...$("said").lines.flatMap(([who, text, kind]) => [element("dt", who), element("dd", text, kind)]),
  );
  if (!("prompt" in turn)) turn = await post("page/turn", { replies: (said = []) });
  [about, replies] = [turn, said];
  $("prompt").textContent = turn.prompt;
  $("ask").hidden = false;
}

function describe({ name, task, strategies, strategy, columns, target, edits }) {
  $("name").textContent = `${name} (${task})`;
  const options = () => strategies.map((each) => new Option(each));
  $("first").replaceChildren(...options());
  $("second").replaceChildren(new Option("nothing", ""), ...options());
  if (strategies.includes(strategy)) $("first").value = strategy;
  $("one-order").hidden = strategies.length > 1;
  $("first").parentNode.hidden = $("second").parentNode.hidden = strategies.length === 1;
  const named = columns.map((column) => `“${column}”`).join(", then ");
  const what = edits ? "The model returns it edited" : `The model writes what it learnt as “${target}”`;
  $("help").textContent =
    (named && `Type a text like those under ${named} in the training file. ${what}. `) +
    "Enter sends, and Shift+Enter starts a new line.";
  if (named) $("reply").placeholder = edits ? "For example: the ferry leaves at noon" : "For example: ferry, noon";
}

async function write(text) {
  const template = $("template").value.trim() || null;
  const strategies = [$("first").value, $("second").value].filter(Boolean);
  const explain = (strategy) => post("page/explain", { source: text, strategy, template });
  const outputs = await Promise.all(strategies.map(explain));
  $("notice").textContent = outputs[0].warnings.join(" ");
  $("source").replaceChildren(
    ...outputs[0].source.map(([piece, positions]) =>
      Object.assign(document.createElement("span"), { textContent: piece, positions }),
    ),
  );
  $("outputs").replaceChildren(...outputs.map((output, i) => article(output, strategies[i])));
  $("step").max = 1 + Math.max(-1, ...outputs.flatMap((each) => each.tokens.map((x) => x.step)));
  $("hint").textContent = HINT;
  $("result").hidden = false;
  if (matchMedia("(prefers-reduced-motion)").matches) seek($("step").max);
  else play();
  return outputs[0].output;
}

function article({ output, tokens, warnings, finished, p_correct }, strategy) {
  const node = $("output").content.cloneNode(true);
  node.querySelector("h2").textContent = strategy;
  node.querySelector(".slots").append(...tokens.map(slot));
  node.querySelector(".text").textContent = output || "(an empty output)";
  node.querySelector(".warnings").textContent = warnings.join(" ");
  const chance = p_correct == null ? "" : ` Its chance to be exactly right is ${percent(Math.min(p_correct, 0.99))}.`;
  node.querySelector(".facts").textContent = (finished ? "Finished." : "Unfinished.") + chance;
  node.querySelector(".copy").onclick = (event) => copy(event.target);
  return node;
}

// By a selection, since the clipboard's own interface is missing on a plain HTTP address.
function copy(button) {
  seek($("step").max);
  getSelection().selectAllChildren(button.parentNode.querySelector(".text"));
  button.textContent = document.execCommand("copy") ? "Copied" : "Selected: now copy it";
}

function slot(token) {
  const node = $("slot").content.firstElementChild.cloneNode(true);
  node.token = token;
  node.querySelector("bdi").textContent = token.label;
  node.querySelector("small").textContent = token.step < 0 ? "given" : percent(token.probability);
  node.style.setProperty("--probability", token.probability);
  node.classList.toggle("given", token.step < 0);
  node.onpointerenter = node.onfocus = node.onclick = () => node.disabled || light(node);
  return node;
}

const percent = (share) => `${Math.round(100 * share)}%`;

function light(node) {
  const { label, step, shares, copied } = node.token;
  const pieces = [...$("source").children];
  const sums = pieces.map((x) => x.positions.reduce((sum, at) => sum + (shares[at] ?? 0), 0));
  const most = step < 0 ? 0 : Math.max(...sums);
  pieces.forEach((piece, i) => {
    piece.style.setProperty("--share", most && (0.75 * sums[i]) / most);
    piece.classList.toggle("most", most > 0 && sums[i] === most);
  });
  for (const each of document.querySelectorAll(".slot")) each.classList.toggle("shown", each === node);
  const word = pieces[sums.indexOf(most)]?.textContent.trim();
  const how = copied ? `It was copied from “${word}”` : `In the source it attended most to “${word}”`;
  $("hint").textContent =
    step < 0
      ? `“${label}” is the template's.`
      : `“${label}” was uncovered in step ${step + 1}. ${most ? `${how} (${percent(most)}).` : ""}`;
}

function seek(steps) {
  clearTimeout(player);
  $("step").value = steps;
  $("count").textContent = `step ${steps} of ${$("step").max}`;
  for (const node of document.querySelectorAll(".slot")) {
    node.disabled = node.token.step >= steps;
    node.classList.toggle("new", node.token.step === steps - 1);
  }
  for (const node of $("outputs").children) {
    node.querySelector(".text").classList.toggle("pending", !!node.querySelector(":disabled"));
  }
}

function play(steps = 0) {
  seek(steps);
  const pause = Math.min(STEP_MILLISECONDS, 4000 / $("step").max);
  if (steps < $("step").max) player = setTimeout(play, pause, steps + 1);
}

// Offers the next example, unless the user has typed on meanwhile.
function ready(sent) {
  const rest = $("reply").value.startsWith(sent) ? $("reply").value.slice(sent.length) : $("reply").value;
  $("reply").value = rest || (about.examples[replies.length] ?? "");
  $("reply").focus();
}

const restart = () =>
  inTurn(async () => {
    await converse([], [], []);
    [latest, $("result").hidden, $("notice").textContent, $("template").value] = [null, true, "", ""];
    ready($("reply").value);
  });

async function send() {
  const typed = $("reply").value;
  if (isSending || !(typed.trim() || about.optional)) return;
  isSending = true;
  await inTurn(async () => {
    const text = about.columns.length ? typed : typed.trim(); // A model of pairs reads white space too.
    const line = text.trim() ? [[$("prompt").textContent, text]] : [];
    await converse([...replies, text], replies.length ? $("said").lines : [], line);
    ready(typed);
  });
  isSending = false;
}

// Takes the model's last turn again, so that the conversation goes on from what is shown.
const rewrite = () => inTurn(() => latest && converse(latest.said, latest.lines, []));
const instead = (act) => (event) => (event.preventDefault(), act());

$("restart").onclick = restart;
$("unlock").onsubmit = instead(() => inTurn(refused));
$("ask").onsubmit = instead(send);
$("send").onclick = (event) => event.detail < 2; // The second of a double click is not for the next prompt.
$("reply").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) $("ask").onsubmit(event);
};
$("options").onsubmit = $("first").onchange = $("second").onchange = instead(rewrite);
$("step").oninput = () => seek(Number($("step").value));
$("play").onclick = () => play();
restart();
