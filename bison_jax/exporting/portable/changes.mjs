// Finds the words in which the output of one piece differs from its source.

// A Chinese character is a word, and so is each space or symbol.
const WORD = /[\p{sc=Han}]|[[\p{L}\p{N}\p{M}]--\p{sc=Han}]+|[^]/gv;
// Only a piece that was truncated has more words. Those beyond count as deleted.
const MAX_COMPARED_WORDS = 20_000;

// Returns the stretches of both texts, each as a pair of "del", "ins" or null, and its text.
export function changesBetween(oldText, newText) {
  const allOldWords = oldText.match(WORD) ?? [];
  const oldWords = allOldWords.slice(0, MAX_COMPARED_WORDS);
  const newWords = newText.match(WORD) ?? [];
  const lengths = commonLengths(oldWords, newWords);

  const changes = [];
  const add = (tag, word) => {
    if (changes.length > 0 && changes.at(-1)[0] === tag) changes.at(-1)[1] += word;
    else changes.push([tag, word]);
  };
  let i = 0;
  let j = 0;
  while (i < oldWords.length || j < newWords.length) {
    if (oldWords[i] === newWords[j]) {
      add(null, newWords[j]);
      i += 1;
      j += 1;
    } else if (i < oldWords.length && lengths[i + 1][j] === lengths[i][j]) {
      add("del", oldWords[i]);
      i += 1;
    } else {
      add("ins", newWords[j]);
      j += 1;
    }
  }
  for (const word of allOldWords.slice(MAX_COMPARED_WORDS)) add("del", word);
  return changes;
}

// Returns a table. Its [i][j] is the length of the longest common subsequence of the old words
// from i on and the new words from j on.
function commonLengths(oldWords, newWords) {
  const newRow = () => new Uint16Array(newWords.length + 1);
  const lengths = Array.from({ length: oldWords.length + 1 }, newRow);
  for (let i = oldWords.length - 1; i >= 0; i--) {
    for (let j = newWords.length - 1; j >= 0; j--) {
      if (oldWords[i] === newWords[j]) {
        lengths[i][j] = lengths[i + 1][j + 1] + 1;
      } else {
        lengths[i][j] = Math.max(lengths[i + 1][j], lengths[i][j + 1]);
      }
    }
  }
  return lengths;
}
