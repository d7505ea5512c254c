// Searches the sections that section_index.py has listed. The stemmer and the stop words are Sphinx's.

const MOST_RESULTS = 30;
const EXCERPT_LENGTH = 240;
// A word counts this many times in a heading, in the first cell of a table's row, and in the title of the page.
const HEADING_WEIGHT = 6;
const ROW_NAME_WEIGHT = 4;
const PAGE_WEIGHT = 2;
const WORD = /\w+(?:&\w+)?/g;
// The manual has one word for each thing. A reader who types another word for it is given the manual's.
const MANUAL_WORDS = {
  ckpt: "checkpoint",
  deactivate: "turn off",
  disable: "turn off",
  huggingface: "transformers",
  mute: "silence",
  notification: "alert",
  oom: "out of memory",
  privacy: "private data",
  storage: "disk space",
  suppress: "silence",
  vram: "GPU memory",
  wandb: "W&B",
};

const stemmer = new window.Stemmer();
const stems = new Map();

function stem(word) {
  const lower = word.toLowerCase();
  if (!stems.has(lower)) stems.set(lower, stemmer.stemWord(lower));
  return stems.get(lower);
}

function wordsOf(text) {
  return text.match(WORD) ?? [];
}

/** A word is also found by its parts: `dead_units` by "dead units", and FSDP2 by "FSDP". */
function termsOf(word) {
  const parts = word.match(/[a-z&]+|\d+/gi) ?? [];
  return (parts.length > 1 ? [word, ...parts] : [word]).map(stem);
}

function inManualWords(query) {
  const byStem = new Map(Object.entries(MANUAL_WORDS).map(([word, ours]) => [stem(word), ours]));
  return query.replace(WORD, (word) => byStem.get(stem(word)) ?? word);
}

function countTerms(section) {
  const counts = new Map();
  const fields = [
    [section.text, 1],
    [section.title, HEADING_WEIGHT],
    [section.rowNames, ROW_NAME_WEIGHT],
    [section.page, PAGE_WEIGHT],
  ];
  for (const [text, weight] of fields) {
    for (const term of wordsOf(text).flatMap(termsOf)) counts.set(term, (counts.get(term) ?? 0) + weight);
  }
  return counts;
}

/** The query's stems. A word that no section has stands for the words that begin with it. */
function termsToFind(query, entries) {
  const words = wordsOf(query.toLowerCase());
  const telling = words.filter((word) => !window.stopwords.has(word));
  const terms = (telling.length ? telling : words).flatMap((word) => {
    if (entries.some(({ counts }) => counts.has(stem(word)))) return [stem(word)];
    return [...stems].filter(([known]) => known !== word && known.startsWith(word)).map(([, term]) => term);
  });
  return [...new Set(terms)];
}

/** By BM25, in favour of sections that have all the terms, or the query word for word. */
function rank(query, terms, entries) {
  const usualLength = entries.reduce((sum, { section }) => sum + section.text.length, 0) / entries.length;
  const rarities = terms.map((term) => {
    const having = entries.filter(({ counts }) => counts.has(term)).length;
    return Math.log(1 + entries.length / having);
  });
  const phrase = query.trim().toLowerCase();
  const scored = entries.map(({ section, counts }) => {
    const damping = 1 + section.text.length / usualLength;
    const found = terms.map((term) => counts.get(term) ?? 0);
    const relevance = found.reduce((sum, count, index) => sum + (rarities[index] * count) / (count + damping), 0);
    const coverage = found.filter(Boolean).length / terms.length;
    const hasPhrase = `${section.title} ${section.text}`.toLowerCase().includes(phrase);
    const isTitle = section.title.toLowerCase() === phrase;
    return { section, score: relevance * coverage * section.weight * (1 + 0.5 * hasPhrase + 0.5 * isTitle) };
  });
  return scored.filter(({ score }) => score > 0).sort((a, b) => b.score - a.score);
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** The first stretch of the text that has the most of the terms, with those marked. */
function excerpt(text, terms) {
  const hits = [...text.matchAll(WORD)].filter(([word]) => termsOf(word).some((term) => terms.includes(term)));
  const starts = [0, ...hits.map((hit) => text.lastIndexOf(" ", hit.index - EXCERPT_LENGTH / 4) + 1)];
  const hitsFrom = (start) => hits.filter(({ index }) => index >= start && index < start + EXCERPT_LENGTH);
  const variety = (start) => new Set(hitsFrom(start).map(([word]) => stem(word))).size;
  const start = starts.reduce((best, other) => (variety(other) > variety(best) ? other : best));
  const end = `${text} `.indexOf(" ", Math.min(text.length, start + EXCERPT_LENGTH));

  const shown = element("p", { className: "context" }, start > 0 ? "… " : "");
  let position = start;
  for (const hit of hitsFrom(start)) {
    shown.append(text.slice(position, hit.index), element("span", { className: "highlighted" }, hit[0]));
    position = hit.index + hit[0].length;
  }
  shown.append(text.slice(position, end), end < text.length ? " …" : "");
  return shown;
}

function statusOf(count) {
  if (count === 0) return "Nothing matches. Try another word, or fewer words.";
  if (count === 1) return "One section matches.";
  return count > MOST_RESULTS ? `The best ${MOST_RESULTS} of ${count} sections.` : `${count} sections match.`;
}

function search(typed) {
  const query = inManualWords(typed);
  const entries = window.sections.map((section) => ({ section, counts: countTerms(section) }));
  const terms = termsToFind(query, entries);
  const results = rank(query, terms, entries);
  const items = results.slice(0, MOST_RESULTS).map(({ section }) => {
    const label = section.title === section.page ? section.page : `${section.page} > ${section.title}`;
    return element("li", {}, element("a", { href: section.url }, label), excerpt(section.text, terms));
  });
  document.getElementById("search-results").replaceChildren(...items);
  const rewording = query === typed ? "" : `Searched for "${query}". `;
  document.getElementById("search-status").textContent = rewording + statusOf(results.length);
}

const asked = new URLSearchParams(location.search).get("q") ?? "";
document.getElementById("query").value = asked;
if (asked.trim()) search(asked);
