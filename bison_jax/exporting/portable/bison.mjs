// Runs the model in this folder, in Node or a browser. Run `npm install` here first.
//
//   node bison.mjs < sources.txt                 writes a row of JSON for each line
//   await (await load(folder)).generate([...])   gives objects with text, finished, p_correct, error
import { Tokenizer } from "@huggingface/tokenizers";
import * as ort from "onnxruntime-web";

const FORMAT_VERSION = 1;
// A code is a token, plus FORM times its form. The form is its case (as it is, capitalised or
// upper), plus GLUED if no space stands before it.
const [FORM, GLUED] = [2 ** 24, 3];
const [MANY_SLOTS, TAIL, SECOND_TRY_NGRAM, NO_BAN] = [512, 8, 4, 2 ** 30];

// The classes are Python's, which the model was trained with.
const pattern = (flags, ...parts) => new RegExp(parts.join("|"), `v${flags}`);
const SPACE = String.raw`[\p{White_Space}\x1c-\x1f]`;
const LETTER = String.raw`[\p{L}\p{Nl}\p{No}]`;
const UNIT = pattern("g",
  String.raw` ?(?:[${LETTER}[\p{M}&&[\0-\ufffe]]]+|\p{Nd}+|([^${SPACE}])\1*)`, SPACE);
const BREAK = pattern("g",
  String.raw`(?<!${SPACE})[${SPACE}--[\n\r]]*[\n\r]${SPACE}*`,
  String.raw`(?:(?<=[.!?…।؟])|(?<=[.!?…]["'”’»\)\]]))${SPACE}+`,
  String.raw`(?<=[。！？])(?![。！？」』”）])${SPACE}*`);
const ABBREVIATION = pattern("", String.raw`(?<![\p{L}\p{N}_])(?:${LETTER}|_|[A-Z][a-z]|Mrs|Prof|vs)\.$`);
const [WORD, END] = [pattern("", `[^${SPACE}]`), pattern("", `(?<!${SPACE})${SPACE}*$`)];
const CASE_CHANGE = /(?<=\p{Lowercase})(?=\p{Uppercase})|(?=\p{Uppercase}\p{Lowercase})/u;
const CHARACTER = /[\0-\x7f]|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}/g;

// Bytes are kept as strings, with a character for each.
const binary = (bytes) => Array.from(bytes, (byte) => String.fromCharCode(byte)).join("");
const bytesOf = (text) => binary(new TextEncoder().encode(text));
const textOf = (bytes) => new TextDecoder("utf-8", { ignoreBOM: true })
  .decode(Uint8Array.from(bytes, (byte) => byte.charCodeAt(0)));
const length = (text) => [...text].length;

function cased(piece, kind) {
  const upper = (bytes) => textOf(bytes).includes("\ufffd") ? bytes : bytesOf(textOf(bytes).toUpperCase());
  return kind ? piece.replace(CHARACTER, (one, at) => (kind === 2 || at === 0 ? upper(one) : one)) : piece;
}

// Any text as codes that read back exactly. What no token spells is written in bytes.
class Codec {
  constructor(rules, settings) {
    this.settings = settings;
    this.tokenizer = new Tokenizer(rules, {});
    // As SentencePiece's table does: a short letter takes its accents in, and then each is looked up.
    const composed = (text) => text.replace(/\P{M}\p{M}+/gu, (x) => (bytesOf(x).length < 6 ? x.normalize("NFC") : x));
    const normalised = (text) => Array.from(composed(text), (x) => settings.normalised[x] ?? x).join("");
    if (settings.normalised) this.tokenizer.normalizer = normalised;
    this.byteLetters = [...(settings.byte_letters ?? "")];
  }

  encode(text) {
    return (text ? ` ${text}`.match(UNIT) : []).flatMap((unit) => this.#unit(unit));
  }

  decode(codes) {
    return textOf(codes.map((code) => this.#bytesOf(code)).join("")).replace(/^ /, "");
  }

  #bytesOf(code) {
    const [form, token] = [Math.floor(code / FORM), code % FORM];
    const { first_byte, first_phrase, phrases } = this.settings;
    if (token >= first_phrase) return binary(phrases[token - first_phrase]);
    const own = token >= first_byte ? binary([token - first_byte]) : cased(this.#spelling(token), form % GLUED);
    return form < GLUED ? ` ${own}` : own;
  }

  #spelling(token) {
    const [piece, mark] = [this.tokenizer.id_to_token(token) ?? "", this.settings.piece_mark];
    const bytes = [...piece].map((letter) => this.byteLetters.indexOf(letter));
    if (!bytes.includes(-1)) return binary(bytes).replace(/^ /, "");
    return bytesOf(piece.startsWith(mark) && piece !== "##" ? piece.slice(mark.length) : piece);
  }

  #unit(unit) {
    if (!WORD.test(unit)) return this.#inBytes(unit);
    const word = unit.replace(/^ /, "");
    const { in_letters, is_uncased } = this.settings;
    const parts = in_letters ? [...word] : is_uncased ? word.split(CASE_CHANGE) : [word];
    const codes = parts.flatMap((part) => this.#word(part));
    return word === unit ? codes : codes.with(0, codes[0] - GLUED * FORM);
  }

  // Where the tokeniser's pieces do not spell it, it is taken apart until they do.
  #word(word) {
    const [codes, letters] = [this.#inPieces(word), [...word]];
    if (codes.length) return codes;
    const hasPiece = letters.map((letter) => this.#inPieces(letter).length > 0);
    if (!hasPiece.includes(true)) return this.#inBytes(word);
    const changes = [...letters.keys()].filter((i) => i > 0 && hasPiece[i] !== hasPiece[i - 1]);
    const starts = [0, ...(changes.length ? changes : [Math.floor(letters.length / 2)])];
    return starts.flatMap((start, i) => this.#word(letters.slice(start, starts[i + 1]).join("")));
  }

  #inPieces(word) {
    const codes = [];
    let rest = bytesOf(word);
    for (const token of this.#tokens(word)) {
      const piece = this.#spelling(token);
      if (!piece) continue;
      const kind = [0, 1, 2].find((each) => rest.startsWith(cased(piece, each)));
      if (kind === undefined || this.settings.barred.includes(token)) return [];
      codes.push(token + (GLUED + kind) * FORM);
      rest = rest.slice(cased(piece, kind).length);
    }
    return rest ? [] : codes;
  }

  // A word's as after a space, and a symbol's as after a word.
  #tokens(word) {
    const ids = (text) => this.tokenizer.encode(text, { add_special_tokens: false }).ids;
    if (/^[\p{L}\p{N}]/u.test(word)) return ids(this.byteLetters.length ? ` ${word}` : word);
    const [before, both] = [ids("a"), ids(`a${word}`)];
    return before.every((token, i) => token === both[i]) ? both.slice(before.length) : ids(word);
  }

  #inBytes(text) {
    return Array.from(new TextEncoder().encode(text), (byte) => this.settings.first_byte + byte + GLUED * FORM);
  }
}

class Model {
  constructor(session, rules, settings) {
    Object.assign(this, { session, settings, codec: new Codec(rules, settings) });
  }

  async generate(sources) {
    if (typeof sources === "string") throw new TypeError("sources must be a list of texts.");
    const generations = [];
    for (const source of sources) {
      generations.push({ text: "", finished: true, p_correct: null, error: null, ...(await this.#generation(source)) });
    }
    return generations;
  }

  // The codes for one piece, their log-probability, and whether the model ended them.
  async #write(piece) {
    const { start, end, slots } = this.settings;
    const tensor = (values, shape) => new ort.Tensor("int64", BigInt64Array.from(values, BigInt), shape);
    const source = tensor([start, ...piece, end], [piece.length + 2]);
    const run = async (most, ban) => {
      const limits = { most: tensor([Math.min(most, slots)], []), no_repeat_ngram: tensor([ban], []) };
      const found = await this.session.run({ source, ...limits });
      const [codes, score] = [Array.from(found.codes.data, Number), found.log_probs.data.reduce((a, b) => a + b)];
      return { codes: codes.filter((code) => code !== end), score, finished: codes.at(-1) === end };
    };
    for (let most = MANY_SLOTS; ; most *= 2) {
      const output = await run(most, NO_BAN);
      const tail = output.codes.slice(-TAIL);
      if (!output.finished && times(tail, output.codes) > Math.max(times(tail, piece), 1)) {
        const second = await run(most, SECOND_TRY_NGRAM); // It loops.
        return second.finished ? second : output;
      }
      if (output.finished || most >= slots) return output;
    }
  }

  async #generation(source) {
    const { source_tokens: room, split_above, cut, json_keys, calibration } = this.settings;
    if (!WORD.test(source) && !this.settings.reads_blanks) return {};
    const isLong = split_above && (length(source) > split_above || this.codec.encode(source).length > room);
    const parts = isLong && WORD.test(source) ? split(source, this.settings.piece_length) : ["", source, ""];
    const pieces = parts.filter((_, i) => i % 2).map((text) => this.codec.encode(text));
    if (!cut && pieces.some((piece) => piece.length > room)) {
      return { finished: false, error: `The source has more than ${room} tokens in one piece.` };
    }
    const outputs = [];
    for (const piece of pieces) outputs.push(await this.#write(cut === "start" ? piece.slice(-room) : piece.slice(0, room)));
    const text = parts.map((gap, i) => (i % 2 ? this.codec.decode(outputs[(i - 1) / 2].codes) : gap)).join("");
    const [finished, fault] = [outputs.every((output) => output.finished), json_keys && faultOf(text, json_keys)];
    if (fault) return { finished: false, error: `The model wrote no valid JSON: ${fault}.` };
    const p_correct = calibration && outputs.reduce((p, { score }) => p * chance(score, ...calibration), +finished);
    return { text, finished, p_correct };
  }
}

// White space and pieces in turn. A piece is some lines or sentences.
function split(text, most) {
  const [first, stop] = [text.search(WORD), text.search(END)];
  const gaps = [...text.slice(0, stop).matchAll(BREAK)]
    .filter(({ 0: gap, index }) => index >= first && index + gap.length < stop
      && !(gap === " " && ABBREVIATION.test(text.slice(Math.max(index - 8, 0), index))));
  const parts = [text.slice(0, first)];
  let start = first;
  for (const [i, { 0: gap, index }] of gaps.entries()) {
    if (length(text.slice(start, gaps[i + 1]?.index ?? stop)) > most) {
      parts.push(text.slice(start, index), gap);
      start = index + gap.length;
    }
  }
  return [...parts, text.slice(start, stop), text.slice(stop)];
}

function times(part, codes) {
  return codes.filter((_, start) => part.every((code, i) => code % FORM === codes[start + i] % FORM)).length;
}

function chance(score, slope, bias) {
  const clipped = Math.min(Math.max(score, -30), -1e-4);
  return 1 / (1 + Math.exp(-slope * (clipped - Math.log(-Math.expm1(clipped))) - bias));
}

function faultOf(text, knownKeys) {
  try {
    if (!(JSON.parse(text) instanceof Object)) return "it is no object or list";
  } catch (error) {
    return error.message;
  }
  const open = []; // the keys of each object around this place
  for (const [found, string, colon] of text.matchAll(/("(?:[^"\\]|\\.)*")(\s*:)?|[{}]/g)) {
    if (found === "{") open.push(new Set());
    if (found === "}") open.pop();
    if (!colon) continue;
    const key = JSON.parse(string);
    if (open.at(-1).has(key)) return "a key stands twice";
    if (knownKeys.length && !knownKeys.includes(key)) return `training never showed the key ${string}`;
    open.at(-1).add(key);
  }
  return null;
}

const isNode = typeof process === "object" && Boolean(process.versions?.node);

// `folder` is a path in Node, and an address in a browser. By default it is this file's.
export async function load(folder) {
  async function read(name) {
    const place = folder ? `${folder}/${name}` : new URL(name, import.meta.url);
    if (isNode) return (await import("node:fs/promises")).readFile(place);
    const response = await fetch(place);
    if (!response.ok) throw new Error(`${name} could not be fetched: ${response.status}`);
    return new Uint8Array(await response.arrayBuffer());
  }
  const json = async (name) => JSON.parse(new TextDecoder().decode(await read(name)));
  const [settings, rules, graph] = await Promise.all([json("settings.json"), json("tokenizer.json"), read("model.onnx")]);
  if (settings.format_version > FORMAT_VERSION) throw new Error("The model is of a newer format. Use its own bison.mjs.");
  ort.env.wasm.numThreads = 1;
  return new Model(await ort.InferenceSession.create(graph), rules, settings);
}

async function main() {
  const [model, { createInterface }] = [await load(), await import("node:readline")];
  let number = 0;
  for await (const line of createInterface({ input: process.stdin.setEncoding("latin1"), crlfDelay: Infinity })) {
    const source = number++ ? textOf(line) : textOf(line).replace(/^\ufeff/, "");
    if (bytesOf(textOf(line)) !== line || line.includes("\0")) {
      console.error(`Line ${number} is not UTF-8. Save the file in that encoding.`);
      process.exit(2);
    }
    const [{ text, error, ...rest }] = await model.generate([source]);
    console.log(JSON.stringify({ source, output: error ? null : text, ...rest, ...(error && { error }) }));
    if (error) process.exitCode = 2;
  }
}

if (isNode && process.argv[1]) {
  const [{ realpath }, { fileURLToPath }] = [await import("node:fs/promises"), await import("node:url")];
  if ((await realpath(process.argv[1]).catch(() => null)) === fileURLToPath(import.meta.url)) await main();
}
