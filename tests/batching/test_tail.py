from hypothesis import given
from hypothesis import strategies as st

from beam_llm.batching.prompts import sort_key
from beam_llm.batching.tail import longest_first
from tests.support.jobs import run_job, write_jsonl

REQUESTS = st.lists(st.tuples(st.text("ab", max_size=4), st.sampled_from([1, 3, 100])), min_size=1)


@given(REQUESTS)
def test_the_longest_branch_comes_first_and_every_prefix_stays_together(requests):
    def key(request):
        return sort_key(b"".join(letter.encode() * 64 for letter in request[0])) + b"end."

    requests.sort(key=key)
    order = longest_first(list(map(key, requests)), [steps for _, steps in requests])
    sent = [requests[index] for index in order]

    assert sorted(order) == list(range(len(requests)))
    for prefix in {text[:end] for text, _ in requests for end in range(5)}:
        places = [place for place, (text, _) in enumerate(sent) if text.startswith(prefix)]
        assert places == list(range(places[0], places[-1] + 1))
        assert sent[places[0]][1] == max(sent[place][1] for place in places)


def test_a_job_starts_its_long_requests_first_unless_ordering_is_off(server, tmp_path):
    rows = [{"prompt": f"row {n}", "params": {"max_tokens": 4 if n % 10 else 300}} for n in range(1, 31)]
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    options = {"endpoint": server.url, "params_column": "params", "max_in_flight": 1}

    run_job(source, tmp_path / "out.jsonl", **options)
    assert sorted(server.prompts[:3]) == ["row 10", "row 20", "row 30"]

    server.requests.clear()
    run_job(source, tmp_path / "out.jsonl", prefix_batching="off", **options)
    assert server.prompts == [row["prompt"] for row in rows]
