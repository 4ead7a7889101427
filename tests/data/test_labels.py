from tuneyard.data.labels import clean_labels

COMPOSED, DECOMPOSED = "d\u00e9j\u00e0", "de\u0301ja\u0300"


def test_spellings_of_a_label_become_the_commonest_with_a_note():
    notes = []
    written = ["Very good", "very  good ", "Very good", "Very good.", "bad", "?", "3.0", "3"]
    cleaned = clean_labels(written, "y", notes)
    assert [cleaned[text] for text in written] == ["Very good"] * 4 + ["bad", "", "3", "3"]
    [note] = notes
    assert note.startswith('"Very good" and "very  good " in "y" are one label')


def test_unicode_forms_are_one_composed_label():
    notes = []
    cleaned = clean_labels({DECOMPOSED: 9, COMPOSED: 1, "non": 5}, "y", notes)
    assert cleaned == {DECOMPOSED: COMPOSED, COMPOSED: COMPOSED, "non": "non"}
    assert "in Unicode form" in notes[0]


def test_known_labels_keep_their_spelling_and_others_are_left_out():
    cleaned = clean_labels(["a", "A", "b.", "c", "na", "skip"], "y", [], ["skip"], ["a", "A", "B"])
    assert cleaned == {"a": "a", "A": "A", "b.": "B", "na": "", "skip": ""}
