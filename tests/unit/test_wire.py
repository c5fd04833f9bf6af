from hypothesis import given
from hypothesis import strategies as st

from box_guest.protocol import wire
from box_guest.protocol.wire import Decoder, Frame, Greeting, Kind, OutOfSync, encode_frame, encode_greeting

OLD, NEW = b"old-link", b"new-link"
A_GREETING_IN_A_PAYLOAD = encode_greeting(Greeting(b"a-forgery"[:8]))[-64:]
frames = st.lists(
    st.builds(
        Frame,
        st.sampled_from(Kind),
        st.integers(0, 2**32 - 1),
        st.binary(max_size=100) | st.sampled_from([A_GREETING_IN_A_PAYLOAD, bytes(wire.MAX_PAYLOAD)]),
    ),
    max_size=5,
)
cuts = st.lists(st.integers(0, 300), max_size=20)


def conversation(nonce, said):
    return encode_greeting(Greeting(nonce)) + b"".join(encode_frame(frame, nonce) for frame in said)


def decode(data, cuts):
    """Cuts from the end, since the start is mostly padding."""
    pieces = []
    for size in cuts:
        at = max(0, len(data) - size)
        data, pieces = data[:at], [data[at:], *pieces]
    decoder = Decoder()
    return [event for piece in [data, *pieces] for event in decoder.feed(piece)]


@given(frames, cuts)
def test_any_chunking_gives_the_same_frames(said, cuts):
    assert decode(conversation(NEW, said), cuts) == [Greeting(NEW), *said]


@given(frames, st.integers(0, 200), st.binary(max_size=50), frames, cuts)
def test_a_new_conversation_is_found_after_a_cut_one_and_any_garbage(old, lost, garbage, new, cuts):
    before = conversation(OLD, old)
    events = decode(before[: len(before) - lost] + garbage + conversation(NEW, new), cuts)
    start = events.index(Greeting(NEW))
    assert events[start + 1 :] == new
    delivered = [event for event in events[:start] if isinstance(event, Frame)]
    assert delivered == old[: len(delivered)]


def test_an_oversized_frame_is_not_waited_for():
    events = Decoder().feed(conversation(NEW, []) + b"\x02\0\0\0\x01\x7f\xff\xff\xff")
    assert isinstance(events[-1], OutOfSync)
