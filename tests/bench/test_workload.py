import gzip
import json
import statistics
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from pdserve.bench.load.prompts import IdWriter, TextWriter
from pdserve.bench.workload.config import LoadConfig, WorkloadConfig
from pdserve.bench.workload.shape import Piece, TurnShape
from pdserve.bench.workload.source import Workload, load_tokenizer
from pdserve.bench.workload.traces import read_trace
from pdserve.common.errors import UsageError

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2024-03-01 23:59:59.2500000,1200,40\n"
    "2024-03-02 00:00:00.0000000,30,7\n"
    "2024-03-02 00:00:03.2500000,500,1\n"
)
MOONCAKE = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]},
    {"timestamp": 1000, "input_length": 700, "output_length": 9, "hash_ids": [0, 3]},
    {"timestamp": 5000, "input_length": 1500, "output_length": 0, "hash_ids": [0, 1, 4]},
]
LINES = "".join(json.dumps(row) + "\n" for row in MOONCAKE)


def saved(tmp_path, content):
    path = tmp_path / "trace"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def rows(conversations):
    return [(each.at, each.turns[0].new_tokens, each.turns[0].output_len) for each in conversations]


def shared_start(left, right):
    return next((i for i, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), len(left))


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
        AZURE.replace(",", "\t").encode("utf-16"),
        gzip.compress(AZURE.encode()),
        AZURE.replace("2024-03-01", "13.03.2024").replace("2024-03-02", "3/14/2024"),
        "sep=;\nMy trace\n\n" + AZURE.replace(",", ";").replace(".", ",").replace("1200", "1.200") + ";;\n",
        AZURE.replace("1200", '"1,200"').replace("ContextTokens", " context tokens").replace(",7", ", 7.0"),
        AZURE.replace("2024-03-02 00", "2024/3/2 0").replace("01 23:59:59.2500000", "02T00:59:59.25+01:00"),
        "\n".join(AZURE.splitlines()[index] for index in (0, 3, 0, 1, 2)),
    ],
)
def test_an_azure_trace_reads_the_same_however_it_was_saved(tmp_path, content):
    assert rows(read_trace(saved(tmp_path, content))) == [(0, 1200, 40), (0.75, 30, 7), (4, 500, 1)]


@pytest.mark.parametrize(
    "content", [LINES, "\ufeff# mine\n" + LINES.replace("\n", "\r\n\r\n"), json.dumps(MOONCAKE, indent=2)]
)
def test_a_mooncake_trace_keeps_its_lengths_and_shared_prefixes(tmp_path, content):
    trace = read_trace(saved(tmp_path, content))
    assert rows(trace) == [(0, 1100, 5), (0, 700, 9), (4, 1500, 1)]
    first, second, third = (IdWriter(None).write(each.turns[0], "salt", True) for each in trace)
    assert [len(first), len(second), len(third)] == [1100, 700, 1500]
    assert shared_start(first, second) // 16 * 16 == 512
    assert shared_start(first, third) // 16 * 16 == 1024


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is not a trace"),
        (AZURE.splitlines()[0], "has no requests"),
        (AZURE.replace("2024-03-02 00:00:00.0000000", "2024-03-02 00:00"), "line 3: TIMESTAMP"),
        (AZURE.replace("2024-03-02", "03/02/2024"), "day or month first"),
        (AZURE.replace("1200", "1,200"), "line 2 has 4 cells"),
        (AZURE.replace("1200", "1.000"), "ambiguous"),
        ("Timestamp;Request tokens;Response tokens\n185;9;9\n1.214;9;9\n", "line 3: .* is ambiguous"),
        (AZURE.replace(",30,", ",-30,"), "line 3: ContextTokens"),
        (AZURE.replace(",7", ","), "line 3: GeneratedTokens"),
        (LINES[:-9], "line 3"),
        (LINES.replace('"input_length": 700, ', ""), "line 2 has no input_length"),
        (LINES.replace("700", "70"), "line 2 has 2 hash_ids for 70 tokens"),
        (LINES.replace("5000", "NaN"), "line 3: timestamp"),
        (LINES.replace('"timestamp": 5000, ', ""), "line 3 has no timestamp"),
        (AZURE.replace("2024-03-02 ", ""), "line 3: TIMESTAMP .* is not a date"),
        (AZURE.replace(".2500000", " PST").replace(".0000000", " PDT"), "mixes the time zones"),
        (b"PK\x03\x04\0\0", "is not text"),
    ],
)
def test_a_bad_trace_is_refused_with_the_place(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read_trace(saved(tmp_path, content))


def azure(write, start=datetime(2023, 11, 16, 11, 59, 58, tzinfo=UTC), seconds=(0, 1, 4)):
    lines = (f'"{write(start + timedelta(seconds=each))}",10,2\n' for each in seconds)
    return "TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(lines)


def times(tmp_path, content, **options):
    return [each.at for each in read_trace(saved(tmp_path, content), **options)]


@pytest.mark.parametrize(
    "pattern",
    [
        "%m/%d/%Y %-I:%M:%S %p",
        "%Y-%m-%d %H:%M:%S UTC",
        "%d %b %Y %H:%M:%S",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%B %d, %Y, %I:%M:%S %p PST",
        "%d.%m.%y %H:%M:%S",
        "%Y%m%dT%H%M%SZ",
        "%s",
        "%s.250",
        "%s000",
        "%s000000000",
    ],
)
def test_dates_read_the_same_however_they_are_written(tmp_path, pattern):
    assert times(tmp_path, azure(lambda moment: moment.strftime(pattern))) == [0, 1, 4]


@pytest.mark.parametrize("pattern", ["%d/%m/%Y %H:%M:%S", "%m/%d/%Y %H:%M:%S"])
def test_the_order_of_day_and_month_is_needed_only_across_days(tmp_path, pattern):
    def trace(day, seconds):
        return azure(lambda moment: moment.strftime(pattern), datetime(2024, 3, day, tzinfo=UTC), seconds)

    assert times(tmp_path, trace(2, (0, 5))) == [0, 5]
    assert times(tmp_path, trace(12, (0, 86405))) == [0, 86405]  # the 13th settles it
    with pytest.raises(UsageError, match="day or month first"):
        times(tmp_path, trace(2, (0, 86405)))


@pytest.mark.parametrize(
    "column", ["5.5 1245.25 1300", "5.5 1,245.25 1,300", "5,5 1.245,25 1.300", "5,5 1'245,25 1'300"]
)
def test_separators_in_timestamps_are_read_by_the_whole_column(tmp_path, column):
    content = "Timestamp;Request tokens;Response tokens\n" + "".join(
        f"{cell};1;1\n" for cell in column.split()
    )
    assert times(tmp_path, content) == [0, 1239.75, 1294.5]


def json_lines(*rows):
    return "".join(json.dumps({"input_length": 40, "output_length": 3, **row}) + "\n" for row in rows)


def test_seconds_are_never_played_as_milliseconds_without_a_word(tmp_path):
    fractional, whole = (json_lines({"timestamp": 0}, {"timestamp": last}) for last in (2.5, 3))
    with pytest.raises(UsageError, match="--trace-time-unit s"):
        times(tmp_path, fractional)
    assert times(tmp_path, fractional, time_unit="s") == [0, 2.5]
    assert (
        "--trace-time-unit s" in Workload(WorkloadConfig(trace=saved(tmp_path, whole)), LoadConfig()).notes[0]
    )
    sparse = saved(tmp_path, json_lines({"timestamp": 0}, {"timestamp": 60.5}))
    assert "--trace-time-unit s" in Workload(WorkloadConfig(trace=sparse), LoadConfig()).notes[0]
    assert not Workload(WorkloadConfig(trace=saved(tmp_path, LINES)), LoadConfig()).notes
    assert times(tmp_path, json_lines({"timestamp": 1700000000}, {"timestamp": 1700000002.5})) == [0, 2.5]
    spreadsheet = "TIMESTAMP,ContextTokens,GeneratedTokens\n45246.5,1,1\n45246.75,1,1\n"
    with pytest.raises(UsageError, match="has no unit"):
        times(tmp_path, spreadsheet)
    assert times(tmp_path, spreadsheet, time_unit="days") == [0, 21600]


def test_a_bailian_trace_has_seconds_and_blocks_of_16(tmp_path):
    first = {"chat_id": 1, "parent_chat_id": -1, "timestamp": 61.5, "hash_ids": [7, 8, 9]}
    second = {"chat_id": 2, "parent_chat_id": 1, "timestamp": 63.75, "hash_ids": [7, 8, 10]}
    trace = read_trace(saved(tmp_path, json_lines(first, second)))
    assert rows(trace) == [(0, 40, 3), (2.25, 40, 3)]
    assert shared_start(*(IdWriter(None).write(each.turns[0], "salt", True) for each in trace)) // 4 * 4 == 32


def test_a_burstgpt_trace_has_whole_prompts_and_failed_requests(tmp_path):
    content = (
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,a,3,ChatGPT,400,20,420,Conversation log\n"
        "6,,0,ChatGPT,0,0,0,API log\n"
        '"1,045.0",a,4,GPT-4,900,30,930,Conversation log\n'
    )
    workload = Workload(WorkloadConfig(trace=saved(tmp_path, content)), LoadConfig())
    assert rows(workload.schedule().conversations) == [(0, 400, 20), (1040, 900, 30)]
    assert "had failed" in workload.notes[0]


def test_sessions_keep_their_turns_and_delays(tmp_path):
    content = json_lines(
        {"session_id": "a", "timestamp": 1000},
        {"session_id": "b", "timestamp": 3000},
        {"session_id": "a", "delay": 250},
        {"session_id": "a", "timestamp": 9000},
    )
    first, second = (
        Workload(WorkloadConfig(trace=saved(tmp_path, content)), LoadConfig()).schedule().conversations
    )
    assert [(turn.think, turn.not_before) for turn in first.turns] == [(0, 0), (0.25, 0), (0, 8)]
    assert (first.at, second.at, len(second.turns)) == (0, 2, 1)


def test_a_trace_keeps_its_rhythm_at_another_rate(tmp_path):
    workload = Workload(WorkloadConfig(trace=saved(tmp_path, AZURE)), LoadConfig())
    assert [each.at for each in workload.schedule().conversations] == [0, 0.75, 4]
    assert [each.at for each in workload.schedule(2).conversations] == [0, 0.1875, 1]


def test_part_of_a_trace_starts_at_zero(tmp_path):
    path = saved(tmp_path, AZURE)
    skipped = Workload(WorkloadConfig(trace=path, skip_requests=1), LoadConfig())
    short = Workload(WorkloadConfig(trace=path, max_request_len=1000), LoadConfig())
    assert rows(skipped.schedule().conversations) == [(0, 30, 7), (3.25, 500, 1)]
    assert (short.schedule(), short.left_out) == (skipped.schedule(), 1)


@pytest.mark.parametrize(("arrivals", "variation"), [("uniform", 0), ("poisson", 1), ("bursty", 3)])
def test_arrivals_have_the_stated_rate_and_variation(arrivals, variation):
    workload = Workload(WorkloadConfig(num_requests=8001), LoadConfig(rate=20, arrivals=arrivals))
    gaps = [later.at - earlier.at for earlier, later in pairwise(workload.schedule().conversations)]
    assert statistics.fmean(gaps) == pytest.approx(0.05)
    assert statistics.stdev(gaps) / 0.05 == pytest.approx(variation, rel=0.1, abs=1e-6)


def test_the_rate_counts_turns():
    schedule = Workload(WorkloadConfig(turns=4), LoadConfig(rate=10, duration=4.2)).schedule()
    assert (schedule.requests, len(schedule.conversations), schedule.conversations[-1].at) == (42, 11, 4)


def test_text_has_the_exact_length_and_sharing(tokenizer_file):
    tokenizer = load_tokenizer(str(tokenizer_file))
    speller = TextWriter(tokenizer)
    one, other, salted = (
        tokenizer.encode(speller.write(TurnShape((Piece(0, 300), Piece(key, 45)), 1), salt, True)).ids
        for key, salt in [(1, "a"), (2, "a"), (1, "b")]
    )
    assert len(one) == len(other) == 345
    assert 300 <= shared_start(one, other) < 305
    assert shared_start(one, salted) < 5


def test_sharegpt_pairs_questions_with_answers(tmp_path, tokenizer_file):
    said = [
        ("gpt", "bam"),
        ("human", " bam bam"),
        ("gpt", " word word word"),
        ("human", " bam"),
        ("gpt", "b"),
    ]
    talks = [{"conversations": [{"from": who, "value": text} for who, text in said]}, {"conversations": []}]
    config = WorkloadConfig(
        sharegpt=saved(tmp_path, json.dumps(talks)), tokenizer=str(tokenizer_file), turns=5
    )
    (conversation,) = Workload(config, LoadConfig()).schedule().conversations
    turns = [(turn.text, turn.new_tokens, turn.output_len) for turn in conversation.turns]
    assert turns == [(" bam bam", 2, 3), (" bam", 1, 1)]


@pytest.mark.parametrize(
    ("config", "load", "message"),
    [
        ({}, {"rate": 0}, "positive"),
        ({}, {"rate": 1, "concurrency": 2}, "give one"),
        ({}, {"duration": 5}, "needs a rate"),
        ({}, {"duration": 5, "concurrency": 4}, "--concurrency has none"),
        ({"sharegpt": "x"}, {}, "--tokenizer"),
        ({"trace": "/no/such/file"}, {}, "cannot read"),
    ],
)
def test_contradictory_flags_are_refused(config, load, message):
    with pytest.raises(UsageError, match=message):
        Workload(WorkloadConfig(**config), LoadConfig(**load)).schedule()
