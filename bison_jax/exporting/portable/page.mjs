// The page shows the output as the user types. The model runs in worker.mjs, so it blocks no key.
import { answerElement, byId, failure, introduction, tooLongForModel, tooLongForPage } from "./common.mjs";

const MAX_SOURCE_CHARACTERS = 200_000;

const worker = new Worker(new URL("worker.mjs", import.meta.url), { type: "module" });
let settings = null;
let request = 0; // counts the texts that the box has held. The worker repeats it in its messages.
let startTime = 0;

function update() {
  const source = byId("source").value;
  const excess = tooLongForPage(source, MAX_SOURCE_CHARACTERS);
  const needsModel = !excess && source.trim() !== "";
  request += 1;
  startTime = performance.now();
  worker.postMessage({ request, source: needsModel ? source : null });
  if (needsModel) {
    byId("output").classList.add("outdated");
    byId("status").textContent = "Working…";
  } else if (excess) {
    showOutput("", answerElement(failure(excess)));
  } else {
    showOutput("Type or paste a text. The output follows as you type.");
  }
}

function showOutput(status, ...elements) {
  byId("status").textContent = status;
  byId("progress").hidden = true;
  byId("output").classList.remove("outdated");
  byId("output").replaceChildren(...elements);
}

function tryExample(example) {
  byId("source").value = example;
  update();
}

// Each kind of message from the worker has one of these functions.
const HANDLERS = {
  loaded(message) {
    settings = message.settings;
    byId("introduction").replaceChildren(...introduction(settings, tryExample));
    byId("ask").hidden = false;
    byId("source").focus();
    update();
  },

  stopped({ error }) {
    byId("ask").hidden = true;
    showOutput("");
    byId("error").textContent = `The model cannot run. ${error}`;
  },

  progress({ done, total }) {
    byId("status").textContent = `Working: ${done} of ${total} pieces are done.`;
    Object.assign(byId("progress"), { hidden: false, max: total, value: done });
  },

  tooLong({ readable }) {
    showOutput("", answerElement(failure(tooLongForModel(readable, settings.is_editing))));
  },

  answered({ generation, changes }) {
    const milliseconds = Math.round(performance.now() - startTime);
    showOutput(`It took ${milliseconds} ms.`, answerElement(generation, { changes }));
  },
};

worker.onmessage = ({ data }) => {
  const isOutdated = "request" in data && data.request !== request;
  if (!isOutdated) HANDLERS[data.kind](data);
};
worker.onerror = () => {
  const cure = "Copy the whole exported folder here again, or export the model again.";
  HANDLERS.stopped({ error: `The file worker.mjs, bison.mjs or changes.mjs did not load. ${cure}` });
};
byId("source").oninput = update;
