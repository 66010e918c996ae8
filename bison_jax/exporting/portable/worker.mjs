// Runs the model for page.mjs, piece by piece, and remembers each piece's output.
import { load } from "./bison.mjs";
import { changesBetween } from "./changes.mjs";

const MAX_CACHED_PIECES = 20_000;

const cache = new Map(); // from a piece's text to { output, changes }, the oldest first
let latest = null; // the page's last message, as { request, source }
let isBusy = false;

// Lets the page's messages in.
function pause() {
  return new Promise((resolve) => {
    const { port1, port2 } = new MessageChannel(); // A timer would wait for some milliseconds.
    port1.onmessage = resolve;
    port2.postMessage(null);
  });
}

async function answerLatest(model) {
  if (isBusy) return;
  isBusy = true;
  for (let answered = null; answered !== latest; ) {
    await pause();
    answered = latest;
    if (answered.source !== null) await answer(model, answered);
  }
  isBusy = false;
}

// Sends the page its answer, unless it asks for another before the last piece is written.
async function answer(model, { request, source }) {
  const document = model.read(source);
  if (document.tooLong !== null) {
    postMessage({ kind: "tooLong", request, readable: readablePart(model, document) });
    return;
  }

  const outputs = [];
  const changes = [[null, document.gaps[0]]];
  const texts = document.error ? [] : document.texts;
  const total = texts.length;
  for (const [done, text] of texts.entries()) {
    if (!cache.has(text)) {
      if (total > 1) postMessage({ kind: "progress", request, done, total });
      await writePiece(model, text);
      await pause();
      if (latest.request !== request) return;
    }
    const piece = cache.get(text);
    outputs.push(piece.output);
    changes.push(...piece.changes, [null, document.gaps[done + 1]]);
  }
  const generation = model.join(document, outputs);
  postMessage({ kind: "answered", request, generation, changes: marksChanges(model) ? changes : null });
}

function marksChanges({ settings }) {
  return settings.is_editing && !settings.json_keys;
}

async function writePiece(model, text) {
  const output = await model.write(text);
  const changes = marksChanges(model) ? changesBetween(text, output.text) : [];
  if (cache.size >= MAX_CACHED_PIECES) cache.delete(cache.keys().next().value);
  cache.set(text, { output, changes });
}

// Returns the source up to where its piece that is too long passes the limit, found by bisection.
function readablePart(model, { texts, gaps, tooLong }) {
  const characters = [...texts[tooLong]];
  const firstCharacters = (count) => characters.slice(0, count).join("");
  let fitting = 0;
  let excessive = characters.length;
  while (excessive - fitting > 1) {
    const middle = Math.floor((fitting + excessive) / 2);
    const fits = model.codec.encode(firstCharacters(middle)).length <= model.settings.source_tokens;
    if (fits) fitting = middle;
    else excessive = middle;
  }
  const before = texts.slice(0, tooLong).map((text, index) => gaps[index] + text);
  return before.join("") + gaps[tooLong] + firstCharacters(fitting);
}

function stop(error) {
  postMessage({ kind: "stopped", error: error.message });
}

try {
  const model = await load();
  self.onmessage = ({ data }) => {
    latest = data;
    answerLatest(model).catch((error) => {
      stop(new Error(`It failed on this text (${error.message ?? error}). Load the page again.`));
    });
  };
  postMessage({ kind: "loaded", settings: model.settings });
} catch (error) {
  stop(error);
}
