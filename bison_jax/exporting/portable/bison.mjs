// Runs the model in this folder: in Node, a page or a worker, with or without a bundler.
// Run `npm install` here first.
//
//   node bison.mjs < sources.txt                writes a row of JSON for each line
//   await (await load(folder)).generate([...])  gives objects with text, finished, truncated,
//                                               p_correct, unfamiliar, error and, for a record,
//                                               value and p_fields
//
// It does what bison.py does, and must give a text the same codes.

const FORMAT_VERSION = 2;

const FIRST_TRY_SLOTS = 512; // They are doubled until the output ends, loops, or has the limit.
const LOOP_TAIL_TOKENS = 8; // An output loops if so many of its last tokens repeat.
const SECOND_TRY_NGRAM = 4; // After a loop, no n-gram of this size may occur twice.
const NO_NGRAM_BAN = 2 ** 30; // No output has an n-gram of this size.
// An edit is sure if its probability is at least this, and if the words that it replaces, times
// the probability that it is wrong, are few.
const MIN_SURE_PROBABILITY = 0.75;
const MAX_EXPECTED_LOST_WORDS = 1.5;
const MIN_PROBABILITY_IF_UNFAMILIAR = 0.9;
const MIN_SCORE = -30;
const MAX_SCORE = -1e-4; // Nearer to 0, the digits of a score are noise.
const CACHE_SIZE = 2 ** 16; // in units
const ERROR_STATUS = 2;
const INVALID_JSON = "The model wrote no valid JSON for this source. Try other words.";

// ---- Codes ----
// A code is a token with its form. The form is a case, plus GLUED if no space stands before it.

const AS_IS = 0;
const CAPITAL = 1;
const UPPER = 2;
const GLUED = 3;
const FORM_STEP = 2 ** 24;

const codeOf = (token, form) => token + form * FORM_STEP;
const tokenOf = (code) => code % FORM_STEP;
const formOf = (code) => Math.floor(code / FORM_STEP);

// ---- Patterns ----
// Those that need to know the letters are in settings.json, since each Unicode has new ones.

const SPACE = String.raw`[\p{White_Space}\x1c-\x1f]`; // as in Python
const LINE_END = String.raw`(?<!${SPACE})[${SPACE}--[\n\r]]*[\n\r]${SPACE}*`;
const SENTENCE_END = String.raw`(?:(?<=[.!?…।؟])|(?<=[.!?…]["'”’»\)\]]))${SPACE}+`;
const UNSPACED_SENTENCE_END = String.raw`(?<=[。！？])(?![。！？」』”）])${SPACE}*`;
const BREAK = new RegExp(`${LINE_END}|${SENTENCE_END}|${UNSPACED_SENTENCE_END}`, "gv");
const ABBREVIATION_WINDOW = 8; // UTF-16 units, which hold the longest and the letter before it
const NON_SPACE = new RegExp(`[^${SPACE}]`, "v");
const TRAILING_SPACE = new RegExp(`(?<!${SPACE})${SPACE}*$`, "v");
const LINE_BREAK = /\r\n|[\r\n]/;
const LINE_ENDS = /([\n\r\v\f\x85\u2028\u2029]+)/;
const ELLIPSIS = /(?:\.\.|…)$/;
// These two bytes of UTF-8 stand side by side within a word. A character from U+3000 on starts a
// word, since its script may have no spaces.
const WITHIN_A_WORD = /^[0-9A-Za-z\x80-\xff][0-9A-Za-z\x80-\xe2]$/;
const LONE_SURROGATE = /[\ud800-\udfff]/u;
const LETTER_WITH_ACCENTS = /(\P{M}\p{M})(\p{M}*)/gu;
// BERT reads these Chinese characters, which take two UTF-16 units, as words like all others.
const RARE_CHINESE = /[\u{20000}-\u{2a6df}\u{2a700}-\u{2b81f}\u{2b920}-\u{2ceaf}\u{2f800}-\u{2fa1f}]/gu;
const MAX_COMPOSED_BYTES = 5; // of a letter with its accents, for SentencePiece to take it as one
const UTF8_CHARACTER =
  /[\0-\x7f]|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}/g;
const JSON_STRING_OR_BRACE = /(?<string>"(?:[^"\\]|\\.)*")(?<colon>\s*:)?|[{}]/g;

function compilePatterns(patterns) {
  const { capital, small_letter: small } = patterns;
  return {
    // A unit is encoded alone. It is a word, a number or a run of one symbol, with the space before
    // it. Any other character of white space is a unit too.
    unit: new RegExp(patterns.unit, "gu"),
    abbreviation: new RegExp(patterns.abbreviation, "u"),
    markers: new RegExp(patterns.markers, "uy"),
    letter: new RegExp(patterns.letter, "u"),
    alphanumeric: new RegExp(patterns.alphanumeric, "u"),
    startsWithCapital: new RegExp(`^${SPACE}*${capital}`, "u"),
    smallLetterOrDigit: new RegExp(`${small}|[0-9]`, "uy"),
    startsAlphanumeric: new RegExp(`^${patterns.alphanumeric}`, "u"),
    hasCapital: new RegExp(patterns.has_capital, "u"),
    // It matches before a capital that is next to a small letter: "i|Phone" and "HTML|Parser".
    caseChange: new RegExp(`(?<=${small})(?=${capital})|(?=${capital}${small})`, "u"),
  };
}

// ---- Texts and bytes ----
// Bytes are kept in a "byte string", which has one character from 0 to 255 for each.

function byteString(bytes) {
  return Array.from(bytes, (byte) => String.fromCharCode(byte)).join("");
}

function toUtf8(text) {
  return byteString(new TextEncoder().encode(text));
}

// Bytes that make no character are left out. A decoder writes U+FFFD for them, so the text is
// first split where it has that character itself.
function fromUtf8(utf8) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const decode = (part) => decoder.decode(Uint8Array.from(part, (byte) => byte.charCodeAt(0)));
  const parts = utf8.split("\xef\xbf\xbd").map((part) => decode(part).replaceAll("\ufffd", ""));
  return parts.join("\ufffd");
}

const characterCount = (text) => [...text].length;
const isBlank = (text) => !NON_SPACE.test(text);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const withoutLeadingSpace = (text) => text.replace(/^ /, "");

// Does what SentencePiece's table does: a short letter takes its first accent in, and then each
// character is looked up.
function normalise(text, replacements) {
  const composed = text.replace(LETTER_WITH_ACCENTS, (letter, start, rest) =>
    toUtf8(letter).length <= MAX_COMPOSED_BYTES ? start.normalize("NFC") + rest : letter,
  );
  return Array.from(composed, (character) => replacements[character] ?? character).join("");
}

// Returns the tokeniser, with a normaliser that does what Python's does.
function newTokenizer(Tokenizer, tokenizerJson, settings) {
  const tokenizer = new Tokenizer(tokenizerJson, {});
  const normalizer = tokenizer.normalizer;
  if (settings.normalised) {
    tokenizer.normalizer = (text) => normalise(text, settings.normalised);
  } else if (normalizer) {
    tokenizer.normalizer = (text) => {
      // Only JavaScript would make a Σ at the end of a word ς.
      const withSigmas = settings.is_uncased ? text.replaceAll("Σ", "σ") : text;
      const splitsChinese = tokenizerJson.normalizer.handle_chinese_chars;
      return normalizer(splitsChinese ? withSigmas.replace(RARE_CHINESE, " $& ") : withSigmas);
    };
  }
  return tokenizer;
}

// Encodes any text as codes that decode to exactly that text. What no token spells is in bytes.
class Forms {
  constructor(tokenizer, settings, patterns) {
    this.tokenizer = tokenizer;
    this.settings = settings;
    this.patterns = patterns;
    this.cachedUnits = new Map();
    // A byte-level vocabulary writes each byte as a visible letter. Others have no such table.
    this.byteLetters = [...(settings.byte_letters ?? "")];
  }

  // A text counts as following a space, so a word has the same codes wherever it stands.
  encode(text) {
    if (!text) return [];
    const units = ` ${text}`.match(this.patterns.unit);
    return units.flatMap((unit) => this.#cachedEncodeUnit(unit));
  }

  decode(codes) {
    const utf8 = codes.map((code) => this.bytesOf(code)).join("");
    return withoutLeadingSpace(fromUtf8(utf8));
  }

  bytesOf(code) {
    const { first_byte: firstByte, first_phrase: firstPhrase, phrases } = this.settings;
    const token = tokenOf(code);
    const form = formOf(code);
    // A phrase brings its own space and case.
    if (token >= firstPhrase) return byteString(phrases[token - firstPhrase]);
    const space = form < GLUED ? " " : "";
    if (token >= firstByte) return space + byteString([token - firstByte]);
    return space + this.#inCase(this.#spelling(token), form % GLUED);
  }

  // Returns a token's bytes, without what marks it as starting or continuing a word.
  #spelling(token) {
    const entry = this.tokenizer.id_to_token(token) ?? "";
    const bytes = [...entry].map((letter) => this.byteLetters.indexOf(letter));
    if (!bytes.includes(-1)) return withoutLeadingSpace(byteString(bytes));
    const marker = this.settings.piece_mark;
    const isMarked = entry.startsWith(marker) && entry !== "##";
    return toUtf8(isMarked ? entry.slice(marker.length) : entry);
  }

  // Returns a token's bytes in a case. A token may hold half a character, which stays as it is.
  #inCase(spelling, letterCase) {
    if (letterCase === AS_IS) return spelling;
    return spelling.replace(UTF8_CHARACTER, (utf8, offset) => {
      if (letterCase === CAPITAL && offset > 0) return utf8;
      const character = fromUtf8(utf8);
      return this.patterns.hasCapital.test(character) ? toUtf8(character.toUpperCase()) : utf8;
    });
  }

  #cachedEncodeUnit(unit) {
    if (this.cachedUnits.size >= CACHE_SIZE) this.cachedUnits.clear();
    if (!this.cachedUnits.has(unit)) this.cachedUnits.set(unit, this.#encodeUnit(unit));
    return this.cachedUnits.get(unit);
  }

  #encodeUnit(unit) {
    if (isBlank(unit)) return this.#encodeBytes(unit);
    const word = withoutLeadingSpace(unit);
    const codes = this.#splitWord(word).flatMap((part) => this.#encodeWord(part));
    if (unit.startsWith(" ")) codes[0] = codeOf(tokenOf(codes[0]), formOf(codes[0]) - GLUED);
    return codes;
  }

  #splitWord(word) {
    if (this.settings.in_letters) return [...word];
    if (this.settings.is_uncased) return word.split(this.patterns.caseChange);
    return [word];
  }

  // Returns glued codes. A word that its tokens do not spell is taken apart until they do.
  #encodeWord(word) {
    const codes = this.#encodeInTokens(word);
    if (codes.length > 0) return codes;
    const letters = [...word];
    const hasToken = letters.map((letter) => this.#encodeInTokens(letter).length > 0);
    if (!hasToken.includes(true)) return this.#encodeBytes(word);

    // The letters with tokens are parted from those without. If all have them, it is halved.
    const starts = [0];
    for (let index = 1; index < letters.length; index++) {
      if (hasToken[index] !== hasToken[index - 1]) starts.push(index);
    }
    if (starts.length === 1) starts.push(Math.floor(letters.length / 2));
    const parts = starts.map((start, index) => letters.slice(start, starts[index + 1]).join(""));
    return parts.flatMap((part) => this.#encodeWord(part));
  }

  // Returns the tokeniser's tokens as glued codes, or none unless they spell the word.
  #encodeInTokens(word) {
    const codes = [];
    let rest = toUtf8(word);
    for (const token of this.#tokenizeWord(word)) {
      const spelling = this.#spelling(token);
      if (!spelling) continue; // It is SentencePiece's lone space.
      const fits = (candidate) => rest.startsWith(this.#inCase(spelling, candidate));
      const letterCase = [AS_IS, CAPITAL, UPPER].find(fits);
      if (letterCase === undefined || this.settings.barred.includes(token)) return [];
      codes.push(codeOf(token, GLUED + letterCase));
      rest = rest.slice(this.#inCase(spelling, letterCase).length);
    }
    return rest === "" ? codes : [];
  }

  // A word gets the tokens that it has after a space, and a symbol those that it has after a word.
  #tokenizeWord(word) {
    if (this.patterns.startsAlphanumeric.test(word)) {
      const isByteLevel = this.byteLetters.length > 0;
      return this.#tokenize(isByteLevel ? ` ${word}` : word);
    }
    const prefix = this.#tokenize("a");
    const joined = this.#tokenize(`a${word}`);
    const keepsPrefix = prefix.every((token, index) => token === joined[index]);
    return keepsPrefix ? joined.slice(prefix.length) : this.#tokenize(word);
  }

  #tokenize(text) {
    return this.tokenizer.encode(text, { add_special_tokens: false }).ids;
  }

  #encodeBytes(text) {
    const bytes = new TextEncoder().encode(text);
    return Array.from(bytes, (byte) => codeOf(this.settings.first_byte + byte, GLUED));
  }
}

// ---- Splitting ----
// text/splitting.py, which bison.py holds, explains the rules. A span is a start and an end.

// Takes a source apart into pieces that are like the training sources of a model that edits.
class Splitter {
  constructor(splitting, patterns, fits) {
    this.splitting = splitting;
    this.patterns = patterns;
    this.fits = fits;
  }

  // Returns gaps and pieces in turn, with a gap at both ends. They join to the source.
  split(source) {
    if (!this.splitting.split_above || isBlank(source)) return ["", source, ""];
    const whatIsRead = this.#whatIsRead;
    let spans = [[0, source.length]];
    for (const divide of [this.#atLines, this.#atSentences, whatIsRead, this.#atLength, whatIsRead]) {
      spans = spans.flatMap(([offset, stop]) => {
        const divided = divide.call(this, source.slice(offset, stop));
        return divided.map(([start, end]) => [offset + start, offset + end]);
      });
    }
    const offsets = [0, ...spans.flat()];
    return offsets.map((offset, index) => source.slice(offset, offsets[index + 1]));
  }

  // Divides at every line, or else around the lines that pass through and before markers.
  #atLines(text) {
    const parts = text.split(LINE_ENDS); // lines and their ends in turn
    const gaps = [];
    let offset = 0;
    for (let index = 1; index < parts.length; index += 2) {
      const [line, ends, nextLine] = parts.slice(index - 1, index + 2);
      const gapStart = offset + line.length;
      offset = gapStart + ends.length;
      const startsItem = this.splitting.passes_markers && this.#markersEnd(nextLine, 0) > 0;
      const isBesideUnread = this.#passes(line) || this.#passes(nextLine);
      if (this.splitting.by_line || startsItem || isBesideUnread) gaps.push([gapStart, offset]);
    }
    return between(gaps, 0, text.length);
  }

  // Divides after each sentence that has surely ended.
  #atSentences(line) {
    if (!this.splitting.by_sentence) return [[0, line.length]];
    const { startsWithCapital, smallLetterOrDigit } = this.patterns;
    let start = this.#markersEnd(line, 0);
    const hasCapitals = startsWithCapital.test(line.slice(start));
    const gaps = [];
    for (const [gapStart, gapEnd] of this.#breakSpans(line, start, line.search(TRAILING_SPACE))) {
      if (gapStart < start) continue; // It is within the markers of this sentence.
      start = this.#markersEnd(line, gapEnd);
      const startsSmall = matchEnd(smallLetterOrDigit, line, gapEnd) > gapEnd;
      const followsEllipsis = ELLIPSIS.test(line.slice(Math.max(gapStart - 2, 0), gapStart));
      const goesOn = (hasCapitals && startsSmall) || followsEllipsis;
      if (start > gapEnd || !goesOn) gaps.push([gapStart, gapEnd]);
    }
    return between(gaps, 0, line.length);
  }

  // Returns the text's span without what passes through, unless that is all of it.
  #whatIsRead(text) {
    let start = this.splitting.passes_markers ? this.#markersEnd(text, 0) : 0;
    let end = text.length;
    const rest = text.slice(start);
    if (isBlank(rest) || this.#passes(rest)) return [];
    if (this.splitting.passes_spaces) {
      start += rest.search(NON_SPACE);
      end = text.search(TRAILING_SPACE);
    }
    return [[start, end]];
  }

  // Divides a long text. Its lines and sentences stay together up to the length of a piece.
  #atLength(text) {
    const { split_above: splitAbove, piece_length: pieceLength } = this.splitting;
    if (characterCount(text) <= splitAbove && this.fits(text)) return [[0, text.length]];
    const start = text.search(NON_SPACE);
    const stop = text.search(TRAILING_SPACE);
    const breaks = this.#breakSpans(text, start, stop);
    const gaps = [];
    for (const [index, gap] of breaks.entries()) {
      // The piece ends at this gap if the next sentence would make it too long.
      const pieceStart = gaps.at(-1)?.[1] ?? start;
      const nextGapStart = breaks[index + 1]?.[0] ?? stop;
      if (characterCount(text.slice(pieceStart, nextGapStart)) > pieceLength) gaps.push(gap);
    }
    return between(gaps, start, stop);
  }

  #breakSpans(text, start, stop) {
    const spans = [];
    for (const match of text.slice(0, stop).matchAll(BREAK)) {
      const end = match.index + match[0].length;
      const before = text.slice(Math.max(match.index - ABBREVIATION_WINDOW, 0), match.index);
      if (match[0] === " " && this.patterns.abbreviation.test(before)) continue;
      if (match.index >= start && end < stop) spans.push([match.index, end]);
    }
    return spans;
  }

  #markersEnd(text, start) {
    return matchEnd(this.patterns.markers, text, start);
  }

  #passes(text) {
    if (isBlank(text) || this.patterns.letter.test(text)) return false;
    const isNumber = this.patterns.alphanumeric.test(text);
    return isNumber ? this.splitting.passes_numbers : this.splitting.passes_symbols;
  }
}

// Returns the spans from `start` to `stop` that the gaps leave.
function between(gaps, start, stop) {
  const starts = [start, ...gaps.map(([, gapEnd]) => gapEnd)];
  return starts.map((spanStart, index) => [spanStart, gaps[index]?.[0] ?? stop]);
}

// Returns where a sticky pattern ends that matches at this offset, or else the offset.
function matchEnd(pattern, text, offset) {
  pattern.lastIndex = offset;
  return pattern.test(text) ? pattern.lastIndex : offset;
}

// ---- Caution ----
// text/caution.py, which bison.py holds, explains the rules. Words are byte strings here.

// Returns the output's codes, with the source's own in the place of each doubtful edit.
function undoDoubtfulEdits(source, { codes: output, logProbs }, codec, caution) {
  if (!caution.doubt_above) return output;
  const old = wordsOf(source, codec);
  const written = wordsOf(output, codec);
  const sourceUtf8 = old.texts.join("");
  const sourceText = withoutLeadingSpace(fromUtf8(sourceUtf8));
  const isLong = characterCount(sourceText) > caution.doubt_above;
  const isUsual = isFamiliar(sourceUtf8, caution) && !isLong;
  if (isUsual && !doesDamage(sourceUtf8, written.texts.join(""), caution)) return output;

  function isDoubtful({ sourceStart, sourceEnd, outputStart, outputEnd }) {
    const replaced = old.texts.slice(sourceStart, sourceEnd).join("");
    const replacement = written.texts.slice(outputStart, outputEnd).join("");
    if (doesDamage(replaced, replacement, caution)) return true;
    // The code after the edit counts too, since that is how the model chooses to skip words.
    const chosen = logProbs.slice(written.starts[outputStart], written.starts[outputEnd] + 1);
    const probability = Math.exp(sum(chosen));
    const isUnsure = !isSure(probability, sourceEnd - sourceStart);
    const nearby = old.texts.slice(Math.max(sourceStart - 1, 0), sourceEnd + 1).join("");
    if (isFamiliar(nearby, caution)) return isLong && isUnsure;
    return probability < MIN_PROBABILITY_IF_UNFAMILIAR || isUnsure;
  }

  const codes = [...output];
  // From the right, so that the indices of the edits still to come stay as they are.
  for (const edit of editsOf(old.texts, written.texts).filter(isDoubtful).reverse()) {
    const original = source.slice(old.starts[edit.sourceStart], old.starts[edit.sourceEnd]);
    const start = written.starts[edit.outputStart];
    codes.splice(start, written.starts[edit.outputEnd] - start, ...original);
  }
  return codes;
}

// Returns whether an edit breaks a character, or changes lines that are to be kept.
function doesDamage(replaced, written, caution) {
  if (toUtf8(fromUtf8(written)) !== written) return true;
  return caution.keeps_lines && written.split("\n").length !== replaced.split("\n").length;
}

function isFamiliar(utf8, caution) {
  return [...fromUtf8(utf8)].every((character) => caution.alphabet.includes(character));
}

function isSure(probability, replacedWords) {
  const expectedLostWords = (1 - probability) * replacedWords;
  return probability >= MIN_SURE_PROBABILITY && expectedLostWords <= MAX_EXPECTED_LOST_WORDS;
}

// Returns the `texts` of the words, and the index at which each `starts`, with the end of the last.
function wordsOf(codes, codec) {
  const texts = [];
  const starts = [];
  for (const [index, code] of codes.entries()) {
    const utf8 = codec.bytesOf(code);
    if (texts.length > 0 && WITHIN_A_WORD.test(texts.at(-1).slice(-1) + utf8.slice(0, 1))) {
      texts[texts.length - 1] += utf8;
    } else {
      texts.push(utf8);
      starts.push(index);
    }
  }
  return { texts, starts: [...starts, codes.length] };
}

// Returns the edits from the left. Each starts as late as it can, where the model left the copy.
function editsOf(source, output) {
  const edits = [];
  let sourceStart = 0;
  let outputStart = 0;
  while (true) {
    while (sourceStart < source.length && source[sourceStart] === output[outputStart]) {
      sourceStart += 1;
      outputStart += 1;
    }
    if (sourceStart === source.length && outputStart === output.length) return edits;

    // The edit ends at the longest run of equal words, or at the longest before that, and so on.
    const edit = { sourceStart, sourceEnd: source.length, outputStart, outputEnd: output.length };
    for (let run; (run = longestRun(source, output, edit)); ) [edit.sourceEnd, edit.outputEnd] = run;
    edits.push(edit);
    sourceStart = edit.sourceEnd;
    outputStart = edit.outputEnd;
  }
}

// Returns where the first longest run of equal words within an edit starts on both sides, or null.
function longestRun(source, output, { sourceStart, sourceEnd, outputStart, outputEnd }) {
  let best = null;
  let bestLength = 0;
  let lengths = new Map(); // of the runs that end at the last source word, by the output's word
  for (let sourceIndex = sourceStart; sourceIndex < sourceEnd; sourceIndex++) {
    const nextLengths = new Map();
    for (let outputIndex = outputStart; outputIndex < outputEnd; outputIndex++) {
      if (source[sourceIndex] !== output[outputIndex]) continue;
      const length = (lengths.get(outputIndex - 1) ?? 0) + 1;
      nextLengths.set(outputIndex, length);
      if (length > bestLength) {
        best = [sourceIndex + 1 - length, outputIndex + 1 - length];
        bestLength = length;
      }
    }
    lengths = nextLengths;
  }
  return best;
}

// ---- Records ----
// records/assembling.py, which bison.py holds, explains the rules. An object is a Map here, which
// keeps the order of its keys, and any other value but a list is its JSON text.

const ITEM = 0;
const ANY_KEY = 1;
const CHECKSUM_FACTOR = 257;
const CHECKSUM_MODULUS = 1_048_573;
const JSON_NUMBER = /^(-?)0*([0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)/;

// Makes the text of a record from the codes that a model wrote.
class Records {
  constructor(schema, codec, firstToken) {
    this.schema = schema;
    this.codec = codec;
    this.firstToken = firstToken;
    this.shapes = new Map(schema.shapes.map((shape) => [JSON.stringify(shape.path), shape]));
  }

  #entriesOf(codes) {
    const entries = [];
    for (const [start, code] of codes.entries()) {
      const field = this.schema.fields[tokenOf(code) - this.firstToken];
      if (field) entries.push({ field, start, codes: [] });
      else entries.at(-1)?.codes.push(code);
    }
    return entries;
  }

  // Returns pairs of a top-level key and its score, as records/field_scores.py explains.
  scoresByKey(keys, { codes, logProbs }) {
    const sums = new Map();
    let speltKey = "";
    for (const { field, start, codes: textCodes } of this.#entriesOf(codes)) {
      if (field.kind === "key" && field.path.length === 1) speltKey = this.codec.decode(textCodes);
      const key = field.path[0] === ANY_KEY ? speltKey : field.path[0];
      const own = logProbs.slice(start, start + 1 + textCodes.length);
      sums.set(key, (sums.get(key) ?? 0) + sum(own));
    }
    return keys.map((key) => [key, sums.get(key) ?? logProbs[codes.length] ?? 0]);
  }

  textOf(codes) {
    const entries = this.#entriesOf(codes);
    if (entries[0]?.field.kind === "plain") return this.codec.decode(entries[0].codes);
    const root = newNode();
    for (const entry of entries) this.#add(root, entry.field, this.codec.decode(entry.codes));
    root.kind ??= this.schema.is_list ? "list" : "object";
    return this.#laidOut(this.#valueOf(root, []), 0);
  }

  #add(root, { path, kind, constant }, text) {
    const beginsMember = kind === "key" || path.at(-1) === ITEM;
    let node = root;
    for (const [index, step] of path.entries()) {
      node.kind ??= step === ITEM ? "list" : "object";
      if ((node.kind === "list") !== (step === ITEM)) return;
      const earlier = node.children.findLast((child) => child.step === step);
      const isNew = !earlier || (beginsMember && index === path.length - 1);
      if (isNew) node.children.push(newNode(step));
      node = isNew ? node.children.at(-1) : earlier;
    }
    const number = text.replaceAll(" ", "").match(JSON_NUMBER);
    if (kind === "key") node.name = text;
    else if (kind === "object" || kind === "list") node.kind ??= kind;
    else if (kind === "constant") node.values.push(this.#constant(constant));
    else if (kind !== "number") node.values.push(this.#quoted(text));
    else if (number) node.values.push(number[1] + number[2]);
  }

  #valueOf(node, path) {
    if (!node.kind) {
      return node.values.length > 1 && this.#shape(path).repeats ? node.values : node.values[0];
    }
    const children = node.children.filter((child) => child.kind || child.values.length > 0);
    if (node.kind === "list") return children.map((child) => this.#valueOf(child, [...path, ITEM]));

    const { keys } = this.#shape(path);
    const members = new Map();
    for (const child of children) {
      const name = child.step === ANY_KEY ? child.name : child.step;
      if (members.has(name)) continue;
      if (child.step === ANY_KEY && !this.#isKnownSpelling(name, path)) continue;
      members.set(name, this.#valueOf(child, [...path, child.step]));
    }
    for (const key of keys) {
      const fallback = this.#shape([...path, key]).default;
      if (fallback && !members.has(key)) members.set(key, fallback);
    }
    if (!this.schema.has_key_order) return members;
    const rank = (name) => [...keys, ANY_KEY].indexOf(keys.includes(name) ? name : ANY_KEY);
    return new Map([...members].sort(([first], [second]) => rank(first) - rank(second)));
  }

  #isKnownSpelling(name, path) {
    let checksum = 0;
    for (const byte of new TextEncoder().encode(name)) {
      checksum = (checksum * CHECKSUM_FACTOR + byte + 1) % CHECKSUM_MODULUS;
    }
    const isShown = this.#shape([...path, ANY_KEY]).checksums?.includes(checksum) ?? true;
    return isShown && !this.#shape(path).keys.includes(name);
  }

  #shape(path) {
    return this.shapes.get(JSON.stringify(path)) ?? { keys: [] };
  }

  #constant(json) {
    return json.startsWith('"') ? this.#quoted(JSON.parse(json)) : json;
  }

  #quoted(text) {
    const escaped = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
    let json = JSON.stringify(text);
    if (this.schema.style.escapes_unicode) json = json.replace(/[^ -~]/g, escaped);
    return this.schema.style.escapes_slashes ? json.replaceAll("/", "\\/") : json;
  }

  #laidOut(value, depth) {
    if (typeof value === "string") return value;
    const { comma, colon, indent } = this.schema.style;
    const isList = Array.isArray(value);
    const inner = (member) => this.#laidOut(member, depth + 1);
    const named = ([key, member]) => this.#quoted(key) + colon + inner(member);
    const parts = isList ? value.map(inner) : [...value].map(named);
    let text = parts.join(comma);
    if (indent !== null && parts.length > 0) {
      const newLine = `\n${indent.repeat(depth + 1)}`;
      text = `${newLine}${parts.join(comma + newLine)}\n${indent.repeat(depth)}`;
    }
    return isList ? `[${text}]` : `{${text}}`;
  }
}

function newNode(step) {
  return { step, kind: null, values: [], children: [], name: "" };
}

// ---- Generating ----

// All models share one runtime, which can do one thing at a time.
let lastTurn = Promise.resolve();

function inTurn(work) {
  const result = lastTurn.then(work);
  lastTurn = result.catch(() => {}); // A failure is for its own caller to handle.
  return result;
}

// An exported model writes greedily, one source at a time. Get one from `load`.
class Model {
  constructor(ort, session, tokenizer, settings) {
    this.ort = ort;
    this.session = session;
    this.settings = settings;
    this.patterns = compilePatterns(settings.patterns);
    this.codec = new Forms(tokenizer, settings, this.patterns);
    const { records, first_phrase: firstToken } = settings;
    this.records = records && new Records(records, this.codec, firstToken);
    const fits = (text) => this.codec.encode(text).length <= settings.source_tokens;
    this.splitter = new Splitter(settings.splitting, this.patterns, fits);
  }

  // Returns one generation for each source, in order. Calls may overlap.
  async generate(sources) {
    if (typeof sources === "string") throw new TypeError("sources must be a list of texts.");
    const generations = [];
    for (const source of sources) generations.push(await this.#generateOne(source));
    return generations;
  }

  async #generateOne(source) {
    const document = this.read(source);
    const outputs = [];
    for (const text of document.error ? [] : document.texts) outputs.push(await this.write(text));
    return this.join(document, outputs);
  }

  // The page takes the next three steps itself, to write only the pieces that have changed.

  // Returns the `texts` of a source's pieces, and the `gaps` before, between and after them.
  // `tooLong` is the index of a piece that does not fit and may not be cut, or else null.
  read(source) {
    const { source_tokens: maxTokens, cut, reads_blanks: readsBlanks } = this.settings;
    if (typeof source !== "string") throw new TypeError("Each source must be a text.");
    const document = { texts: [], gaps: [""], truncated: false, tooLong: null, error: null };
    if (isBlank(source) && !readsBlanks) return document;
    const surrogate = source.search(LONE_SURROGATE);
    if (surrogate >= 0) {
      const line = lineAfter(source.slice(0, surrogate));
      return { ...document, error: `Line ${line} of the source has half of a character. Remove it.` };
    }

    const parts = this.splitter.split(source); // gaps and pieces in turn
    const gaps = parts.filter((_, index) => index % 2 === 0);
    const texts = parts.filter((_, index) => index % 2 === 1);
    const tooLong = texts.findIndex((text) => this.codec.encode(text).length > maxTokens);
    if (tooLong < 0 || cut) return { ...document, texts, gaps, truncated: tooLong >= 0 };
    const line = lineAfter(parts.slice(0, 2 * tooLong + 1).join(""));
    const error =
      `The text from line ${line} of the source is too long: this model reads ` +
      `${maxTokens} tokens (words or parts of words) at once. Shorten it.`;
    return { ...document, texts, gaps, tooLong, error };
  }

  // Returns the output of one piece, which depends on nothing but its text.
  async write(text) {
    const { source_tokens: maxTokens, cut } = this.settings;
    const piece = this.codec.encode(text);
    const fitted = cut === "start" ? piece.slice(-maxTokens) : piece.slice(0, maxTokens);
    const output = await this.#writeCodes(fitted);
    if (this.records) return { ...output, text: this.records.textOf(output.codes) };
    const codes = output.finished
      ? undoDoubtfulEdits(fitted, output, this.codec, this.settings.caution)
      : output.codes;
    return { ...output, text: this.codec.decode(codes) };
  }

  // Returns the generation of a document, from the output of each of its pieces.
  join({ gaps, truncated, error }, outputs) {
    if (error) return failure(error);
    const text = gaps.map((gap, index) => gap + (outputs[index]?.text ?? "")).join("");
    if (outputs.length === 0) return { ...failure(null), text, finished: true, truncated };
    const jsonKeys = this.settings.json_keys;
    if (jsonKeys && !this.records && !isValidJson(text, jsonKeys)) return failure(INVALID_JSON);
    const finished = outputs.every((output) => output.finished);
    const value = jsonKeys && isValidJson(text, []) ? JSON.parse(text) : null;
    const unfamiliar = outputs.some((output) => output.isUnfamiliar);
    const pCorrect = this.#pCorrect(outputs, finished && !unfamiliar);
    const chances = { p_correct: pCorrect, p_fields: this.#pFields(value, outputs, pCorrect) };
    return { text, finished, truncated, ...chances, unfamiliar, error, value };
  }

  // Returns the output for the codes of one piece. If it loops, there is a second try.
  async #writeCodes(piece) {
    for (let slots = FIRST_TRY_SLOTS; ; slots *= 2) {
      const output = await this.#runGraph(piece, slots, NO_NGRAM_BAN);
      if (output.finished) return output;
      if (isLooping(output.codes, piece)) {
        const secondTry = await this.#runGraph(piece, slots, SECOND_TRY_NGRAM);
        return secondTry.finished ? secondTry : output;
      }
      if (slots >= this.settings.slots) return output;
    }
  }

  // Returns the codes, their log-probabilities with the sum, and whether the model ended them.
  async #runGraph(piece, slots, noRepeatNgram) {
    const { start: startToken, end: endToken } = this.settings;
    const source = [startToken, ...piece, endToken];
    const inputs = {
      source: this.#int64Tensor(source, [source.length]),
      most: this.#int64Tensor([Math.min(slots, this.settings.slots)], []),
      no_repeat_ngram: this.#int64Tensor([noRepeatNgram], []),
    };
    const results = await inTurn(() => this.session.run(inputs));
    const codes = Array.from(results.codes.data, Number);
    const logProbs = Array.from(results.log_probs.data);
    const finished = codes.at(-1) === endToken;
    if (finished) codes.pop();
    const { familiarity } = this.settings.confidence;
    const isUnfamiliar = Boolean(familiarity) && isFar(results.source_mean.data, familiarity);
    return { codes, logProbs, score: sum(logProbs), finished, isUnfamiliar };
  }

  #int64Tensor(values, shape) {
    return new this.ort.Tensor("int64", BigInt64Array.from(values, BigInt), shape);
  }

  // Returns the chance that the outputs of all pieces are right, or null if that is not known.
  #pCorrect(outputs, isUsual) {
    const { confidence } = this.settings;
    if (confidence.slope === undefined) return null;
    if (!isUsual) return 0;
    return outputs.reduce((chance, { score }) => chance * calibrated(score, confidence), 1);
  }

  #pFields(value, [output], pCorrect) {
    const { fields } = this.settings.confidence;
    if (!fields || !value || Array.isArray(value) || pCorrect === null) return null;
    const chanceOf = (score) => pCorrect && Math.max(calibrated(score, fields), pCorrect);
    const scores = this.records.scoresByKey(Object.keys(value), output);
    return Object.fromEntries(scores.map(([key, score]) => [key, chanceOf(score)]));
  }
}

function calibrated(score, { slope, bias }) {
  const clipped = Math.min(Math.max(score, MIN_SCORE), MAX_SCORE);
  const logOdds = clipped - Math.log(-Math.expm1(clipped));
  return 1 / (1 + Math.exp(-slope * logOdds - bias));
}

// Returns whether a source's mean state is unlike those of training, as in inference/familiarity.py.
function isFar(state, { centre, directions, variance, threshold }) {
  const offsets = centre.map((mean, index) => state[index] - mean);
  const along = (vector) => sum(vector.map((part, index) => part * offsets[index]));
  const explained = sum(directions.map((direction) => along(direction) ** 2));
  return (along(offsets) - explained) / variance > threshold;
}

function failure(error) {
  const unknown = { p_correct: null, p_fields: null, unfamiliar: false };
  return { text: "", finished: false, truncated: false, ...unknown, error, value: null };
}

// Returns the number of the line on which the text after this one starts.
function lineAfter(text) {
  return text.split(LINE_BREAK).length;
}

// Returns whether the output's last tokens recur in it, and more often than in the source.
function isLooping(outputCodes, sourceCodes) {
  const output = outputCodes.map(tokenOf);
  const source = sourceCodes.map(tokenOf);
  const tail = output.slice(-LOOP_TAIL_TOKENS);
  return countTail(tail, output) > Math.max(countTail(tail, source), 1);
}

function countTail(tail, tokens) {
  const isAt = (start) => tail.every((token, offset) => token === tokens[start + offset]);
  return [...tokens.keys()].filter(isAt).length;
}

// Returns whether the text is an object or a list. If no keys are known, any key will do.
function isValidJson(text, knownKeys) {
  try {
    if (!(JSON.parse(text) instanceof Object)) return false;
  } catch {
    return false;
  }
  // JSON.parse hides a key that stands twice, so the keys are read from the text.
  const openObjects = []; // the keys so far of each object around this place
  for (const match of text.matchAll(JSON_STRING_OR_BRACE)) {
    if (match[0] === "{") openObjects.push(new Set());
    if (match[0] === "}") openObjects.pop();
    if (!match.groups.colon) continue;
    const key = JSON.parse(match.groups.string);
    const siblingKeys = openObjects.at(-1);
    if (siblingKeys.has(key)) return false;
    if (knownKeys.length > 0 && !knownKeys.includes(key)) return false;
    siblingKeys.add(key);
  }
  return true;
}

// ---- Loading, and the command ----
// Bundlers follow an `import("name")` and a `new URL("name", import.meta.url)` only where the name
// is written out. They refuse an `await` outside a function, and Node's own modules.

const IS_NODE = typeof process === "object" && Boolean(process.versions?.node);

const NO_RUNTIME =
  `The runtime did not load. Run "npm install" in the model's folder, ` +
  "and keep the node_modules that it makes with that folder.";

const importUnbundled = (name) => import(/* webpackIgnore: true */ /* @vite-ignore */ name);

// `folder` is a path in Node, and an address in a browser. By default it is this file's.
export async function load(folder) {
  const opening = (name, open) => openFile(folder, name, open);
  const [ort, { Tokenizer }] = await importLibraries();
  const settings = await opening("settings.json", parseSettings);
  const tokenizer = await opening("tokenizer.json", (bytes) =>
    newTokenizer(Tokenizer, parseJson(bytes), settings),
  );
  if (folder && !IS_NODE) ort.env.wasm.wasmPaths ??= await servedWasmPaths(folder);
  const session = await opening("model.onnx", (bytes) => newSession(ort, bytes));
  return new Model(ort, session, tokenizer, settings);
}

// Its message names what is at fault, and the cure.
class LoadError extends Error {}

async function importLibraries() {
  // Without a bundler, a worker knows no package by its name. Nor does a page without an import map.
  const byPath = (path) => () => importUnbundled(`./node_modules/${path}`);
  const runtime = IS_NODE
    ? importUnbundled("onnxruntime-web")
    : import("onnxruntime-web/wasm").catch(byPath("onnxruntime-web/dist/ort.wasm.min.mjs"));
  const tokenizers = import("@huggingface/tokenizers").catch(
    byPath("@huggingface/tokenizers/dist/tokenizers.min.mjs"),
  );
  try {
    return await Promise.all([runtime, tokenizers]);
  } catch (error) {
    throw new LoadError(NO_RUNTIME, { cause: error });
  }
}

// Vite and webpack bring the runtime's WebAssembly along, but esbuild leaves it in the folder.
async function servedWasmPaths(folder) {
  const address = `${folder}/node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.wasm`;
  const response = await fetch(address, { method: "HEAD" }).catch(() => null);
  // The status does not tell, since many servers give their start page for a file that they lack.
  const isServed = response?.headers.get("content-type") === "application/wasm";
  return isServed ? { wasm: response.url } : undefined;
}

function addressOf(folder, name) {
  if (folder) return `${folder}/${name}`;
  const beside = {
    "settings.json": new URL("./settings.json", import.meta.url),
    "tokenizer.json": new URL("./tokenizer.json", import.meta.url),
    "model.onnx": new URL("./model.onnx", import.meta.url),
  };
  return beside[name];
}

// Returns what `open` makes of a file's bytes.
async function openFile(folder, name, open) {
  try {
    return await open(await readBytes(addressOf(folder, name)));
  } catch (error) {
    if (error instanceof LoadError) throw error;
    const file = folder ? `${folder}/${name}` : name;
    const cure = "Copy it here again from the exported folder, or export the model again.";
    throw new LoadError(`The file ${file} is missing or damaged. ${cure}`, { cause: error });
  }
}

async function readBytes(address) {
  if (IS_NODE) {
    const { readFile } = await importUnbundled("node:fs/promises");
    return readFile(address);
  }
  const response = await fetch(address);
  if (!response.ok) throw new Error(`${address} could not be fetched: ${response.status}`);
  return new Uint8Array(await response.arrayBuffer());
}

const parseJson = (bytes) => JSON.parse(new TextDecoder().decode(bytes));

function parseSettings(bytes) {
  const settings = parseJson(bytes);
  if (settings.format_version !== FORMAT_VERSION) {
    throw new LoadError("The model is of another format. Use the bison.mjs that came with it.");
  }
  return settings;
}

async function newSession(ort, graph) {
  ort.env.wasm.numThreads = 1;
  try {
    return await inTurn(() => ort.InferenceSession.create(graph));
  } catch (error) {
    if (!String(error).includes("no available backend")) throw error;
    throw new LoadError(NO_RUNTIME, { cause: error });
  }
}

// Answers each line of the standard input with a row of JSON.
async function main() {
  const model = await load();
  const { createInterface } = await importUnbundled("node:readline");
  // As Latin-1 each line comes as a byte string, so its encoding can be checked.
  const input = process.stdin.setEncoding("latin1");
  let number = 0;
  for await (const utf8 of createInterface({ input, crlfDelay: Infinity })) {
    number += 1;
    const line = fromUtf8(utf8);
    // A NUL is a sign of UTF-16.
    if (toUtf8(line) !== utf8 || line.includes("\0")) {
      console.error(`Line ${number} is not UTF-8. Save the file in that encoding.`);
      process.exit(ERROR_STATUS);
    }
    const source = number === 1 ? line.replace(/^\ufeff/, "") : line;
    const [generation] = await model.generate([source]);
    const { text, finished, truncated, p_correct, p_fields, unfamiliar, error, value } = generation;
    const row = { source, output: text, finished, truncated, p_correct, unfamiliar };
    if (value !== null) row.value = value;
    if (p_fields !== null) row.p_fields = p_fields;
    if (error) {
      row.output = null;
      row.error = error;
      process.exitCode = ERROR_STATUS;
    }
    console.log(JSON.stringify(row));
  }
}

// Returns whether Node was started on this file, which may have been named by a link.
async function isMainProgram() {
  // In a bundle, this file's address is that of the user's program.
  if (!IS_NODE || !process.argv[1] || !import.meta.url?.endsWith("/bison.mjs")) return false;
  const { realpath } = await importUnbundled("node:fs/promises");
  const { fileURLToPath } = await importUnbundled("node:url");
  const started = await realpath(process.argv[1]).catch(() => null);
  return started === fileURLToPath(import.meta.url);
}

async function runIfMainProgram() {
  try {
    if (await isMainProgram()) await main();
  } catch (error) {
    if (!(error instanceof LoadError)) throw error;
    console.error(error.message);
    process.exitCode = ERROR_STATUS;
  }
}

runIfMainProgram();
