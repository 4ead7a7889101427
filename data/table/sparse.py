"""A table's rows as a sparse matrix: scaled numbers, one-hot levels, and the TF-IDF of n-grams."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from tuneyard.data.table.encoder import TableEncoder
from tuneyard.data.table.features import NATIVE, Category, Text
from tuneyard.data.table.rows import Rows, TableData

Arrays = Mapping[str, np.ndarray]

_SLOTS = 2**18
"""N-grams are hashed, and no vocabulary is stored. Each kind of each column has so many slots."""
_CHARACTER_SHARE, _MOST_FOR_CHARACTERS = 8, 500
"""Character n-grams cost the most. They get an eighth of a text's reach, up to this length."""
_MOST_WEIGHTS = 1_000_000
"""Of a linear model, over all its outputs. It leaves out the rarest n-grams and levels."""
_INTERCEPT = 100
"""A large constant needs only a small weight, which a penalty then hardly touches."""

_counted = WeakKeyDictionary[Rows, sparse.csr_array]()


def fit_vocabulary(data: TableData) -> Arrays:
    """The n-grams that recur in the training rows, with their inverse document frequencies."""
    if not len(data.encoder.owners("texts")):
        return {}
    rows = np.bincount(_counts(data.encoder, data.train).indices, minlength=1)
    commonest = np.argsort(-rows, kind="stable")[: _MOST_WEIGHTS // data.encoder.n_outputs]
    slots = np.sort(commonest[rows[commonest] > 1]).astype(np.int32)
    idf = 1 + np.log(len(data.train) / rows[slots], dtype=np.float32)
    return {"slots": slots, "idf": idf}


def sparse_inputs(
    encoder: TableEncoder, vocabulary: Arrays, rows: Rows, knots: int = 0
) -> sparse.csr_array:
    """With `knots`, each number also has a broken line, through so many evenly spaced points."""
    numbers, native = rows.numbers("standard"), rows.numbers(NATIVE)
    blocks = [sparse.csr_array(np.pad(numbers, [(0, 0), (1, 0)], constant_values=_INTERCEPT))]
    for codes, feature in zip(native.T, encoder.native_features, strict=True):
        if isinstance(feature, Category) and feature.embedded:
            levels = min(len(feature.levels), _MOST_WEIGHTS // encoder.n_outputs)
            known = (codes > 0) & (codes <= levels)
            blocks.append(_one_each(codes * known, known, levels + 1))
    for normal in rows.numbers("quantile").T[: encoder.n_continuous] if knots else ():
        below, beyond = np.divmod((normal / 5 + 0.5).clip(0, 1) * (knots - 1), 1)
        blocks += [
            _one_each(below, 1 - beyond, knots + 1) + _one_each(below + 1, beyond, knots + 1)
        ]
    if "slots" in vocabulary:
        blocks.append(_tf_idf(_counts(encoder, rows), vocabulary))
    return sparse.hstack(blocks, format="csr", dtype=np.float32)


def _one_each(columns: np.ndarray, values: np.ndarray, width: int) -> sparse.csr_array:
    """A matrix with one entry in each row."""
    starts = np.arange(len(columns) + 1, dtype=np.int32)
    return sparse.csr_array((values, columns.astype(np.int32), starts), (len(columns), width))


def _tf_idf(counts: sparse.csr_array, vocabulary: Arrays) -> sparse.csr_array:
    """The words of each text have a length of 1, and so have its character n-grams."""
    found = counts[:, vocabulary["slots"]]
    found.data = (1 + np.log(found.data)) * vocabulary["idf"][found.indices]
    rows = np.repeat(np.arange(found.shape[0]), np.diff(found.indptr))
    parts = rows * (counts.shape[1] // _SLOTS) + (vocabulary["slots"] // _SLOTS)[found.indices]
    found.data /= np.sqrt(np.bincount(parts, np.square(found.data)))[parts]
    return found


def _counts(encoder: TableEncoder, rows: Rows) -> sparse.csr_array:
    """The n-grams of each text column. They are remembered for as long as the rows exist."""
    if rows not in _counted:
        blocks, features = [], [one for one in encoder.inputs if isinstance(one, Text)]
        for feature, cells in zip(features, rows.array("texts").T, strict=True):
            texts = pa.array(cells, pa.large_string())
            reach = min(feature.reach // _CHARACTER_SHARE, _MOST_FOR_CHARACTERS)
            beginnings = pc.utf8_slice_codeunits(texts, 0, reach)
            blocks += [_word_ngrams(texts), _character_ngrams(beginnings)]
        _counted[rows] = sparse.hstack(blocks, format="csr", dtype=np.float32)
    return _counted[rows]


def _words(texts: pa.Array) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Each word's row and code, and the words that the codes stand for. A mark is a word too."""
    folded = pc.utf8_lower(texts)
    split = pc.utf8_split_whitespace(pc.replace_substring_regex(folded, r"[\pP\pS]", r" \0 "))
    rows, words = pc.list_parent_indices(split), pc.list_flatten(split)
    filled = pc.not_equal(words, "")
    coded = pc.dictionary_encode(words.filter(filled))
    return rows.filter(filled).to_numpy(), coded.indices.to_numpy(), coded.dictionary.to_pylist()


def _word_ngrams(texts: pa.Array) -> sparse.csr_array:
    """Words, and pairs of neighbours."""
    from sklearn.utils import murmurhash3_32

    rows, codes, words = _words(texts)
    hashes = np.array([murmurhash3_32(word, positive=True) for word in words], np.int64)[codes]
    joined = rows[1:] == rows[:-1]
    slots = np.append(hashes, (hashes[:-1] * 1_000_003 + hashes[1:])[joined]) % _SLOTS
    return _tally(np.append(rows, rows[1:][joined]), slots, (len(texts), _SLOTS))


def _character_ngrams(texts: pa.Array) -> sparse.csr_array:
    """Those of each different word are found once, which is several times faster than by text."""
    from sklearn.feature_extraction.text import HashingVectorizer

    rows, codes, words = _words(texts)
    hasher = HashingVectorizer(
        analyzer="char_wb", ngram_range=(2, 4), n_features=_SLOTS, alternate_sign=False, norm=None
    )
    of_words = sparse.csr_array(hasher.transform([*words, ""]), dtype=np.float32)
    return _tally(rows, codes, (len(texts), len(words) + 1)) @ of_words


def _tally(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    places = rows.astype(np.int32), columns.astype(np.int32)
    return sparse.csr_array((np.ones(len(rows), np.float32), places), shape)
