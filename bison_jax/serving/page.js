// The page holds a conversation with the model. With a model of pairs, each has only one answer.
import {
  answerElement,
  byId,
  element,
  failure,
  introduction,
  textElement,
  tooLongForModel,
  tooLongForPage,
} from "./common.mjs";
import { hideExplanation, showExplanation } from "./explanation.js";

const TIMEOUT_SECONDS = 90;
const PLAIN_STRATEGY = "left_to_right"; // Another one is shown beside it.
const NO_VALID_JSON = "The model wrote no valid JSON for this source. Try other words.";

let model = null; // the server's description of it
let currentTurn = null; // the prompt for the user, and whether a blank reply will do
let replies = []; // all that was said in this conversation, by both sides
// A line of a transcript has a `speaker`, and the user's `text` or the model's `answer` and `note`.
let transcript = []; // the lines of `replies`
let lastModelTurn = null; // the replies, the lines and the template that led to the last answer
let suggestion = ""; // what the page itself last put into the box
let taskQueue = Promise.resolve();
let failedTask = null; // It is tried again when the user gives the API key.
let isSending = false;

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

// Returns the answer for a source, with what showExplanation needs.
async function fetchOutput(source, strategy, template) {
  const excess = tooLongForPage(source, model.max_characters);
  if (excess) return { ...failure(excess), strategy, tokens: [], segments: [] };

  const output = await post("page/explain", { source, strategy, template });
  let error = output.error;
  if (output.readable !== null) error = tooLongForModel(output.readable, output.is_in_pieces);
  else if (error && model.json_keys) error = NO_VALID_JSON;
  return { ...output, error, strategy, originOf: originFinder(output, strategy) };
}

// Origins take a pass for each token. So of a source in several pieces, only the piece that the
// user points at is explained, as a source of its own.
function originFinder({ pieces, origins }, strategy) {
  const originsByPiece = new Map(pieces.length === 1 ? [[0, origins]] : []);

  async function fetchOrigins(piece) {
    try {
      const alone = await post("page/explain", { source: pieces[piece], strategy });
      return alone.origins;
    } catch (error) {
      originsByPiece.delete(piece);
      throw error;
    }
  }

  return async ({ piece, index }) => {
    if (!originsByPiece.has(piece)) originsByPiece.set(piece, fetchOrigins(piece));
    const originsOfPiece = await originsByPiece.get(piece);
    return originsOfPiece[index] ?? null;
  };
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
      byId("error").scrollIntoView({ block: "nearest" });
      failedTask = task;
    }
    byId("status").textContent = "";
  });
  return taskQueue;
}

// The conversation.

function isOfPairs() {
  return model.source_columns.length > 0;
}

// Lets the model answer if it is its turn, and then prompts the user.
// `repliesSoFar` go to the server, and `lines` are how the transcript shows them.
// Returns what the box should then hold.
async function advanceConversation(repliesSoFar, lines, template = null) {
  let turn = await fetchNextTurn(repliesSoFar);
  if (model === null) describeModel(turn);
  let takenBack = null;

  if ("source" in turn) {
    const answer = await generateAndExplain(turn.source, template);
    lastModelTurn = { replies: repliesSoFar, lines, template };
    const line = { speaker: "model", answer, note: templateNote(template) };
    if (answer.error) {
      // The user gets the reply back, to mend it. Any column of a pair may be at fault.
      const keptCount = isOfPairs() ? 0 : repliesSoFar.length - 1;
      showTranscript([...lines, line]);
      takenBack = repliesSoFar[keptCount];
      repliesSoFar = repliesSoFar.slice(0, keptCount);
      lines = lines.slice(0, -1);
      turn = await fetchNextTurn(repliesSoFar);
    } else {
      repliesSoFar = [...repliesSoFar, answer.text];
      turn = isOfPairs() ? {} : await fetchNextTurn(repliesSoFar);
      // A model of pairs ends after every output, which makes none of them a final answer.
      if (!("prompt" in turn) && !isOfPairs()) line.speaker = "model, final answer";
      lines = [...lines, line];
      showTranscript(lines);
    }
  } else {
    // The last answer is no longer the last word, so no setting may bring its conversation back.
    lastModelTurn = null;
    hideExplanation();
    showTranscript(lines);
  }

  // What ended a conversation stays in view until the next one begins.
  if (!("prompt" in turn)) {
    repliesSoFar = [];
    turn = await fetchNextTurn(repliesSoFar);
  }
  currentTurn = turn;
  replies = repliesSoFar;
  transcript = replies.length > 0 ? lines : [];
  byId("prompt").textContent = turn.prompt;
  byId("ask").hidden = false;
  return takenBack ?? model.example_replies[replies.length] ?? "";
}

function templateNote(template) {
  return template ? `This answer fills the template “${template}”. The next one will not.` : "";
}

// Explains an output for each chosen strategy, and returns the first.
async function generateAndExplain(source, template) {
  const strategies = [byId("first").value, byId("second").value].filter(Boolean);
  const outputs = await Promise.all(strategies.map((name) => fetchOutput(source, name, template)));
  document.body.classList.toggle("in-columns", isInColumns(source));
  // The transcript shows the first answer. To compare two, each stands under its tokens.
  const cardOf = (output) => (outputs.length > 1 ? answerElement(output) : null);
  showExplanation(outputs.map((output) => ({ ...output, card: cardOf(output) })));
  byId("options").hidden = false;
  return outputs[0];
}

// Lines of one length are mostly meant to stand under each other.
function isInColumns(text) {
  const lines = text.trim().split("\n");
  return lines.length > 2 && lines.every((line) => line.length === lines[0].length);
}

function showTranscript(lines) {
  const elements = [];
  for (const { speaker, text, answer, note } of lines) {
    const said = answer ? answerElement(answer, { note }) : textElement("div", "text", text);
    elements.push(textElement("dt", "muted", speaker), element("dd", answer ? "model" : "", said));
  }
  byId("said").replaceChildren(...elements);
}

// Fills in the heading and the menus of strategies, once.
function describeModel(description) {
  const { name, task, strategies, strategy } = description;
  model = description;
  byId("name").textContent = `${name} (${task})`;
  byId("introduction").replaceChildren(...introduction(model, tryExample));

  const makeOptions = () => strategies.map((strategyName) => new Option(strategyName));
  byId("first").replaceChildren(...makeOptions());
  byId("second").replaceChildren(new Option("nothing", ""), ...makeOptions());
  if (strategies.includes(strategy)) byId("first").value = strategy;
  if (byId("first").value !== PLAIN_STRATEGY && strategies.length > 1) {
    byId("second").value = PLAIN_STRATEGY;
  }
  byId("one-order").hidden = strategies.length > 1;
  byId("first").parentNode.hidden = strategies.length === 1;
  byId("second").parentNode.hidden = strategies.length === 1;
}

// Puts a text into the box in place of an old one. What the user has typed since is kept instead.
function suggest(text, oldText) {
  const box = byId("reply");
  const typedSince = box.value.startsWith(oldText) ? box.value.slice(oldText.length) : box.value;
  box.value = typedSince || text;
  suggestion = text;
}

async function beginConversation() {
  const text = await advanceConversation([], []);
  byId("options").hidden = true;
  byId("template").value = "";
  suggest(text, byId("reply").value);
  byId("reply").focus();
}

// The example begins a new conversation. Further columns, or a system message, stay empty.
function tryExample(example) {
  enqueue(async () => {
    await beginConversation();
    if (!isOfPairs() && currentTurn.optional) await advanceConversation([""], []);
    const blanks = model.source_columns.slice(1).map(() => "");
    const lines = [{ speaker: currentTurn.prompt, text: example }];
    suggest(await advanceConversation([...replies, example, ...blanks], lines), suggestion);
  });
}

async function sendReply() {
  if (isSending) return;
  const typed = byId("reply").value;
  isSending = true;
  await enqueue(async () => {
    refuseUnsendable(typed);
    const text = isOfPairs() ? typed : typed.trim(); // A model of pairs reads white space too.
    const lines = [...transcript];
    if (text.trim()) lines.push({ speaker: currentTurn.prompt, text });
    // A template holds for one answer.
    if (typedTemplate() === lastModelTurn?.template) byId("template").value = "";
    suggest(await advanceConversation([...replies, text], lines, typedTemplate()), typed);
    byId("reply").focus();
    byId("said").lastElementChild?.scrollIntoView({ block: "nearest" });
  });
  isSending = false;
}

function refuseUnsendable(text) {
  if (!text.trim() && !currentTurn.optional) {
    byId("reply").focus();
    throw new Error("The box is empty. Type a text, and then send it.");
  }
  const excess = tooLongForPage(text, model.max_characters);
  if (excess) throw new Error(excess);
  const repliesWithAnswer = replies.length + 2;
  if (repliesWithAnswer > model.max_replies) {
    throw new Error("This conversation is as long as the server takes. Press “Start again”.");
  }
}

function typedTemplate() {
  const template = byId("template").value.trim();
  const excess = tooLongForPage(template, model.max_characters);
  if (excess) throw new Error(`The template is too long. ${excess}`);
  return template || null;
}

// Takes the model's last turn again, so that the conversation goes on from what is shown.
function regenerate() {
  enqueue(async () => {
    if (!lastModelTurn) return;
    const text = await advanceConversation(lastModelTurn.replies, lastModelTurn.lines, typedTemplate());
    if (byId("reply").value === suggestion) suggest(text, suggestion);
  });
}

// The controls.

// Returns a handler that runs the action in place of the browser's own, such as loading a page.
function insteadOfDefault(action) {
  return (event) => {
    event.preventDefault();
    action();
  };
}

byId("restart").onclick = () => enqueue(beginConversation);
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

enqueue(beginConversation);
