// Every text from the user or the model enters the page through textContent, and so stays text.

const $ = (id) => document.getElementById(id);
const HINT = "Point at a token, or move to it with Tab, to see what it drew on in the source.";
const STEP_MILLISECONDS = 350;

let replies = []; // all that was said in this conversation, by both sides
let source = null; // of the outputs that are shown
let player = null;
let isBusy = false;

async function post(path, body) {
  const headers = $("key").value ? { Authorization: `Bearer ${$("key").value}` } : {};
  const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body) });
  const answer = await response.json();
  $("unlock").hidden = response.status !== 401;
  if (response.status === 401) {
    $("key").focus();
    throw new Error($("key").value ? "That key is wrong." : "This server needs its API key.");
  }
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

// One action at a time, with its error shown.
const action = (work) => async (event) => {
  event?.preventDefault();
  if (isBusy) return;
  isBusy = true;
  $("error").textContent = "";
  $("status").textContent = "Working. A setting that is new takes some seconds to compile.";
  try {
    await work();
  } catch (error) {
    $("error").textContent = error.message;
  }
  $("status").textContent = "";
  isBusy = false;
};

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className, dir: "auto" });
}

// Lets the model answer for as long as it is its turn, and then prompts the user.
async function converse(said, lines) {
  let turn = await post("page/turn", { replies: said });
  if (!$("first").length) describe(turn);
  while ("source" in turn) {
    const output = await write(turn.source);
    said = [...said, output];
    lines = [...lines, ["model", output, "model"]];
    turn = await post("page/turn", { replies: said });
  }
  // What ended a conversation stays in view until the next one begins.
  if (!replies.length || !said.length) $("said").replaceChildren();
  for (const [who, text, kind] of lines) $("said").append(element("dt", who), element("dd", text, kind));
  if (!("prompt" in turn)) turn = await post("page/turn", { replies: (said = []) });
  replies = said;
  $("prompt").textContent = turn.prompt;
  $("reply").value = turn.examples[replies.length] ?? "";
  $("ask").hidden = false;
  $("reply").focus();
}

function describe({ name, task, strategies, strategy }) {
  $("name").textContent = `${name} (${task})`;
  const options = () => strategies.map((each) => new Option(each));
  $("first").replaceChildren(...options());
  $("second").replaceChildren(new Option("nothing", ""), ...options());
  if (strategies.includes(strategy)) $("first").value = strategy;
  if (strategies.length === 1) $("first").parentNode.hidden = $("second").parentNode.hidden = true;
}

async function write(text, template) {
  const strategies = [$("first").value, $("second").value].filter(Boolean);
  const explain = (strategy) => post("page/explain", { source: text, strategy, template });
  const outputs = await Promise.all(strategies.map(explain));
  source = text;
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

function article({ output, tokens, warnings }, strategy) {
  const node = $("output").content.cloneNode(true);
  node.querySelector("h2").textContent = strategy;
  node.querySelector(".slots").append(...tokens.map(slot));
  node.querySelector(".text").textContent = output || "(an empty output)";
  node.querySelector(".warnings").textContent = warnings.join(" ");
  return node;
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

const restart = action(() => converse([], []));
$("unlock").onsubmit = $("restart").onclick = restart;
$("ask").onsubmit = action(() => {
  const text = $("reply").value.trim();
  return converse([...replies, text], text ? [[$("prompt").textContent, text]] : []);
});
$("reply").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) $("ask").onsubmit(event);
};
const rewrite = action(() => write(source, $("template").value.trim() || null));
$("options").onsubmit = $("first").onchange = $("second").onchange = rewrite;
$("step").oninput = () => seek(Number($("step").value));
$("play").onclick = () => play();
restart();
