"""Strategies that the property tests share."""

from hypothesis import strategies as st


@st.composite
def damaged(draw, originals, insertions):
    """One of the texts or byte strings, with a few parts cut, doubled or replaced."""
    text = draw(originals)
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(text)))
        end = start + draw(st.sampled_from([0, 0, 1, 1, 3, 10, 40, len(text)]))
        new = draw(st.sampled_from([text[:0], text[start:end] * 2]) | insertions)
        text = text[:start] + new + text[end:]
    return text


@st.composite
def with_a_value_replaced(draw, document, values):
    """A JSON document in which one value, at any depth, is another."""
    if not document or not isinstance(document, dict | list) or draw(st.integers(0, 7)) == 7:
        return draw(values)
    copy = document.copy()
    key = draw(st.sampled_from([*copy] if isinstance(copy, dict) else range(len(copy))))
    copy[key] = draw(with_a_value_replaced(copy[key], values))
    return copy
