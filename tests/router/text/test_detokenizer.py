from hypothesis import given, settings
from hypothesis import strategies as st

from twinpool.router.text.detokenizer import Detokenizer


def cut_at_first_stop(text, stops):
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, matches))]
    return text


@settings(max_examples=500)
@given(
    st.text("abé🙂", max_size=12),
    st.lists(st.text("abé🙂", min_size=1, max_size=4), max_size=3),
    st.lists(st.integers(1, 5), min_size=48, max_size=48),
)
def test_the_text_does_not_depend_on_how_its_bytes_are_split_into_tokens(text, stops, sizes):
    detokenizer, data, sent = Detokenizer(stops), text.encode(), ""
    for size in sizes:
        if not detokenizer.has_stopped:
            sent += detokenizer.push(data[:size])
            data = data[size:]
    assert sent + detokenizer.finish() == cut_at_first_stop(text, stops)


def test_a_stop_that_was_passed_over_does_not_end_the_text_later():
    detokenizer = Detokenizer(["a", "abc"])
    assert detokenizer.push(b"a", may_stop=False) + detokenizer.push(b"x") == "ax"


def test_text_is_held_back_only_while_it_may_become_a_stop():
    detokenizer = Detokenizer(["END"])
    assert [detokenizer.push(data) for data in (b"aE", b"N", b"x", b"b")] == ["a", "", "ENx", "b"]
