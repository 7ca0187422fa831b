"""BM25 search, with the analysis and constants of the official Lucene index."""

import re
from array import array
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import bm25s
import numpy as np
from bm25s.stopwords import STOPWORDS_EN
from bm25s.tokenization import Tokenized
from Stemmer import Stemmer

MAX_HITS = 50
# Unicode's word rules keep some marks between two letters (o'clock) or two digits (9.5).
_WORD = re.compile(r"\w+(?:(?:(?<=[^\W\d])[.:'’](?=[^\W\d])|(?<=\d)[.,;'’](?=\d))\w+)*")


def analyse(text: str) -> list[str]:
    return list(filter(None, map(_term, _WORD.findall(text.lower()))))


@lru_cache(maxsize=2**17)
def _term(word: str) -> str:
    """The word as it is indexed, or an empty text for a stop word."""
    word = word.removesuffix("'s").removesuffix("’s")
    if word in STOPWORDS_EN:
        return ""
    # A stemmer has state, so threads cannot share one.
    return Stemmer("porter", 0).stemWord(word) if len(word) > 2 else word


def write_index(documents: Iterable[str], folder: Path) -> None:
    vocabulary = {"": 0}
    # Arrays take half the memory of lists, and the terms of every document are held at once.
    terms = [
        array("i", [vocabulary.setdefault(term, len(vocabulary)) for term in analyse(document)])
        for document in documents
    ]
    index = bm25s.BM25(k1=0.9, b=0.4, method="lucene", csc_backend="scipy")
    index.index(Tokenized(terms, vocabulary), show_progress=False)
    index.save(folder, allow_pickle=False, show_progress=False)


class Index:
    """A saved index, mapped into memory. Threads may share it."""

    def __init__(self, folder: Path) -> None:
        self._bm25 = bm25s.BM25.load(folder, mmap=True, allow_pickle=False, show_progress=False)

    def search(self, query: str) -> list[int]:
        """The positions of the best matching documents. A tie goes to the earlier one."""
        scores = self._bm25.get_scores_from_ids(self._bm25.get_tokens_ids(analyse(query)))
        hits = np.flatnonzero(scores)
        if len(hits) > MAX_HITS:
            hits = hits[scores[hits] >= np.partition(scores[hits], -MAX_HITS)[-MAX_HITS]]
        return hits[np.argsort(-scores[hits], kind="stable")[:MAX_HITS]].tolist()
