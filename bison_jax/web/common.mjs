// What the served page and the exported page share: how they present a model, and its answers.
// Every text from the user, the owner or the model enters through textContent, and so stays text.

const MIN_SURE_CHANCE = 0.9;
const MAX_SHOWN_PERCENT = 99; // A page never promises that anything is right.
const QUOTED_CHARACTERS = 30; // of a source that is too long, before the place of the limit
const COPIED_MILLISECONDS = 2000;
const JSON_INDENT = 2;
// A token is a string, an empty object or list, a sign, or any other value.
const JSON_TOKEN = /"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:]+/g;

export function byId(id) {
  return document.getElementById(id);
}

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  for (const child of children) node.append(child);
  return node;
}

// Makes an element for a text that may be written from right to left.
export function textElement(tag, className, text) {
  const node = element(tag, className, text);
  node.dir = "auto";
  return node;
}

export function percent(share) {
  const whole = Math.min(Math.floor(100 * share), MAX_SHOWN_PERCENT);
  return whole < 1 ? "<1%" : `${whole}%`;
}

function quoted(text) {
  return `“${text}”`;
}

// ---- The model ----

// Returns the elements that say what the model does. `model` has the keys of settings.json.
export function introduction(model, tryExample) {
  const elements = [textElement("p", "about", model.about || describeKind(model))];
  if (model.example) {
    const button = element("button", "quiet", "Try it");
    button.type = "button";
    button.onclick = () => tryExample(model.example);
    const label = element("span", "muted", "Example: ");
    const example = element("p", "text", label, element("bdi", "", model.example));
    elements.push(element("div", "example", example, button));
  }
  return elements;
}

function describeKind({ json_keys, is_editing, source_columns, target_column }) {
  if (json_keys?.length > 0) {
    return `This model turns a text into JSON, with the fields ${json_keys.map(quoted).join(", ")}.`;
  }
  if (json_keys) return "This model turns a text into JSON.";
  if (is_editing) return "This model edits a text, and keeps what needs no change.";
  if (source_columns.length === 0) return "This model holds a conversation with you.";
  const read = source_columns.map(quoted).join(" and ");
  return `This model reads a ${read} like those that it was trained on, and writes its ${quoted(target_column)}.`;
}

// ---- Failures ----
// An answer is { text, finished, truncated, p_correct, p_fields, unfamiliar, error }.
// `error` is in plain words.

export function failure(error) {
  return { text: "", finished: false, truncated: false, p_correct: null, error };
}

// `readable` is the source up to the place where it, or one of its pieces, passes the model's limit.
export function tooLongForModel(readable, isInPieces) {
  const lines = readable.trimEnd().split(/\r\n|\r|\n/);
  const lastCharacters = [...lines.at(-1)].slice(-QUOTED_CHARACTERS).join("");
  const place = `The model can read it only as far as ${quoted(`…${lastCharacters}`)}`;
  if (isInPieces) {
    return `Line ${lines.length} has a sentence that is too long. ${place}. Shorten it, or make it two.`;
  }
  return `The text is too long. ${place}, in line ${lines.length}. Shorten it.`;
}

// Returns what is wrong with a text of more characters than a page takes, or else null.
export function tooLongForPage(text, maxCharacters) {
  const characters = [...text];
  if (characters.length <= maxCharacters) return null;
  const line = characters.slice(0, maxCharacters).join("").split("\n").length;
  const limit = maxCharacters.toLocaleString("en");
  return `This page takes ${limit} characters, and the text passes that in line ${line}. Shorten it, or give it in parts.`;
}

// ---- Answers ----

// Shows an answer under its verdict. `changes` are pairs of a tag, which may be null, and a text.
export function answerElement(answer, { changes = null, note = "" } = {}) {
  const { state, title, detail } = verdictOf(answer);
  const verdict = element("p", "verdict", element("strong", "", title), ` ${detail}`);
  const heading = element("div", "heading", verdict);
  const card = element("div", `answer ${state}`, heading);
  if (answer.error) return card;

  if (note) card.append(element("p", "note", note));
  if (answer.truncated) {
    card.append(element("p", "note", "The source was truncated: it is longer than the model reads."));
  }
  if (!answer.text.trim()) card.append(element("p", "note", "The output is empty."));
  const output = outputElement(answer.text, changes);
  card.append(output);
  if (answer.text.trim()) heading.append(copyButton(answer.text, output));
  return card;
}

function verdictOf({ finished, truncated, p_correct, p_fields, unfamiliar, error }) {
  if (error) return { state: "failed", title: "No output.", detail: error };
  if (!finished) {
    const detail = "It reached a limit before the model ended it. Try a shorter text.";
    return { state: "unfinished", title: "Unfinished.", detail };
  }
  // The chance is that of the part that was read, and would mislead.
  if (truncated) return { state: "doubtful", title: "Doubtful.", detail: "A part was not read." };
  if (unfamiliar) {
    const detail = "The source is unlike those that the model was trained on, so check the output.";
    return { state: "doubtful", title: "Unfamiliar.", detail };
  }
  if (p_correct === null) return { state: "unrated", title: "Finished.", detail: "" };
  const detail = `Its chance to be exactly right is ${percent(p_correct)}.`;
  if (p_correct < MIN_SURE_CHANCE) {
    return { state: "doubtful", title: "Doubtful.", detail: detail + fieldsToCheck(p_fields) };
  }
  return { state: "sure", title: "Likely right.", detail };
}

function fieldsToCheck(chances) {
  const doubtful = Object.entries(chances ?? {}).filter(([, chance]) => chance < MIN_SURE_CHANCE);
  const named = doubtful.map(([key, chance]) => `${quoted(key)} (${percent(chance)})`);
  return named.length > 0 ? ` Check ${named.join(", ")}.` : "";
}

function outputElement(text, changes) {
  if (!changes && isJson(text)) return element("div", "text json", ...jsonLines(text));
  const output = textElement("div", "text", "");
  for (const [tag, part] of changes ?? [[null, text]]) {
    output.append(tag ? element(tag, "", part) : part);
  }
  return output;
}

function isJson(text) {
  try {
    return JSON.parse(text) instanceof Object;
  } catch {
    return false;
  }
}

// Indents JSON by its tokens. To parse it and write it again would change numbers such as 12.50.
function jsonLines(text) {
  const lines = [];
  let depth = 0;
  let startsLine = true;
  for (const token of text.match(JSON_TOKEN)) {
    const opens = token === "{" || token === "[";
    const closes = token === "}" || token === "]";
    if (closes) depth -= 1;
    if (startsLine || closes) {
      lines.push(element("div", "", " ".repeat(JSON_INDENT * depth)));
      lines.at(-1).style.setProperty("--indent", JSON_INDENT * depth);
    }
    const line = lines.at(-1);
    if (token === ":") line.append(": ");
    else if (token === ",") line.lastChild.append(token);
    else line.append(element("span", "", token));
    if (opens) depth += 1;
    startsLine = opens || token === ",";
  }
  return lines;
}

// Copies by a selection, since the clipboard's own interface is missing on a plain HTTP address.
function copyButton(text, output) {
  const button = element("button", "copy quiet", "Copy");
  button.type = "button";
  button.setAttribute("aria-live", "polite");
  const giveExactText = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  button.onclick = () => {
    getSelection().selectAllChildren(output);
    document.addEventListener("copy", giveExactText);
    const wasCopied = document.execCommand("copy");
    document.removeEventListener("copy", giveExactText);
    button.textContent = wasCopied ? "Copied" : "Selected: now copy it";
    setTimeout(() => (button.textContent = "Copy"), COPIED_MILLISECONDS);
  };
  return button;
}
