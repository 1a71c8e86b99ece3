// Makes a search for an error message list the message's entry on the Errors page.
// Sphinx's own search links only to the top of that page, and finds nothing for a pasted message,
// whose shapes and names are on no page.

const wordsOf = (text) => text.toLowerCase().match(/[a-z]\w*/g) ?? [];

// The length of the longest sequence of words that both lists have in the same order.
function wordsInCommon(some, others) {
  let row = Array(others.length + 1).fill(0);
  for (const word of some) {
    const next = [0];
    others.forEach((other, i) =>
      next.push(word === other ? row[i] + 1 : Math.max(row[i + 1], next[i])),
    );
    row = next;
  }
  return row.at(-1);
}

// A query matches if it is a part of a message, or holds nearly all of one, as a traceback does.
function matchingEntries(query) {
  const typed = wordsOf(query);
  const matches = ERROR_MESSAGES.flatMap((message) => {
    const quoted = wordsOf(message.text);
    const common = wordsInCommon(typed, quoted);
    const isPart = common > 0 && common >= 0.8 * typed.length;
    const holdsIt = common >= 0.8 * quoted.length;
    const match = { ...message, score: common + common / quoted.length, sure: holdsIt || common > 2 };
    return isPart || holdsIt ? [match] : [];
  });
  matches.sort((a, b) => b.score - a.score);
  return matches.filter((match, i) => matches.findIndex((m) => m.anchor === match.anchor) === i);
}

// Sphinx shows its results from the last to the first.
const asResults = (matches) =>
  matches.map((m) => [m.page, m.title, `#${m.anchor}`, m.description, m.score, m.page]).reverse();

// One or two words may name a subject and not a message, so their entries keep the page's rank.
const searchPages = Search._performSearch;
Search._performSearch = (query, ...terms) => {
  const [results, matches] = [searchPages(query, ...terms), matchingEntries(query)];
  const rank = results.findIndex(([page, , anchor]) => page === matches[0]?.page && !anchor);
  if (rank >= 0) results.splice(rank, 1, ...asResults(matches.filter((m) => !m.sure)));
  return [...results, ...asResults(matches.filter((m) => m.sure))];
};
