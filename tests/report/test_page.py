import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloom.errors import InputError
from fedloom.report import charts
from fedloom.report.comparison import Comparison, curve
from fedloom.report.page import confusion, write_report
from support.jobs import FRAGILE, TASKS
from support.reports import HOSTILE, Page, make_run


def test_a_real_run_has_every_part_and_names_stay_text(tmp_path, train):
    (tmp_path / "odd.py").write_text(f"""{TASKS.read_text()}
class Odd(Plain):
    def clients(self):
        nan = TensorDataset(torch.full((2, 4), torch.nan), torch.zeros(2).long())
        return super().clients() | {{{HOSTILE!r}: TensorDataset(*make_data(1, 77)), "<b>broken": nan}}
    def metrics(self):
        return {{{HOSTILE!r}: accuracy}}
    def test_data(self):
        return {{{HOSTILE!r}: super().test_data()}}
""")
    changes = {"task": {"name": f"{tmp_path}/odd.py:Odd"}, "clients_per_round": 1.0, "rounds": 2}
    result = train(FRAGILE, **changes, eval={"per_client": True}, cluster={"workers": 0}, out=tmp_path / "<i>run")
    page = Page([result.out])
    assert not {"script", "b", "link", "img"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert "url(" not in page.source and "\u202e" not in page.source
    assert "<script>alert(1)</script>\"'&\\u202e|77|" in page.text
    assert "<i>run|0|finished|2|" in page.text
    assert "Round 2|left out '<b>broken' (not finite)|" in page.text
    assert "Where the time went|download|training|upload|" in page.text
    cells = [int(count) for count in re.findall(r'--share: \d+%">(\d+)<', page.source)]
    assert cells == [count for row in result.summary["confusion"] for count in row if count]


def test_seeds_share_a_band_and_other_settings_are_compared(tmp_path):
    runs = [
        make_run(tmp_path / "a-0", [4, 2]),
        make_run(tmp_path / "a-1", [6, 1, 0.5], seed=1),
        make_run(tmp_path / "b", [3, 3], client={"clip": 5}, cluster={"proxy": "me:secret@localhost:1"}),
        make_run(tmp_path / "edited", [9, 9]),
    ]
    comparison = Comparison([*runs, runs[0]])
    assert [experiment.label for experiment in comparison.experiments] == ["a-* (2 seeds)", "b", "edited"]
    points = curve(comparison.experiments[0].records, "test/loss", lambda _, moment: moment.bytes)
    assert points == [
        charts.CurvePoint(1500, 5, 4, 6),
        charts.CurvePoint(3000, 1.5, 1, 2),
        charts.CurvePoint(4500, 0.5, 0.5, 0.5),
    ]
    page = Page(runs)
    assert "Differs|a-* (2 seeds)|b|edited|client.clip|–|5|–|The same in all runs" in page.text
    assert "a-1|1|stopped|3|6.0 s|4.5 kB|0.5|" in page.text
    assert page.tags.count("polygon") == 3 and "secret" not in page.source


def test_points_lie_at_their_ticks(tmp_path):
    comparison = Comparison([make_run(tmp_path / "a", [4, 2])])
    for by, label, last in (("round", "round", "2"), ("time", "seconds", "4"), ("bytes", "kB up and down", "3")):
        chart = comparison.charts(by)["test/loss"]
        x, y = ({text: at for at, text in axis.ticks} for axis in (chart.x, chart.y))
        assert (chart.x_label, chart.curves[0]["marks"]) == (label, [(x[last], y["2"])])
        assert y["4"] < y["2"]


def test_failures_are_listed_and_a_diverged_run_shows_no_old_value(tmp_path):
    run = make_run(tmp_path / "a", [7.25, None], {"reason": "diverged"}, {"lost_workers": ["w1"], "updated": False})
    text = Page([run]).text
    assert (
        "Round 2|lost the worker 'w1'; no client counted, so the model stayed as it was; not finite: test loss" in text
    )
    assert "finished: diverged|2|4.0 s|3.0 kB|–|" in text


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(tmp_path):
    run = make_run(tmp_path / "a", [9 if at == 4321 else 1 + at % 7 / 10 for at in range(5000)])
    source = Page([run]).source
    assert len(source) < 40_000
    assert f",{float(charts.TOP)} " in re.search(r'<g class.*?<polyline points="(.*?)"', source, re.DOTALL)[1]


def test_of_many_classes_those_with_mistakes_are_shown(tmp_path):
    matrix = [[9 * (row == column) for column in range(100)] for row in range(100)]
    matrix[70][95] = 3
    shown = confusion(Comparison([make_run(tmp_path / "a", [1], {"confusion": matrix})]).records[0])
    assert (len(shown.classes), shown.classes[-2:], shown.rows[-2][-1]) == (20, [70, 95], (3, 0.25))


def test_a_run_with_no_rounds_or_damaged_files_is_shown_or_refused(tmp_path, caplog):
    assert "No round has been recorded" in Page([make_run(tmp_path / "new", [])]).text
    run = make_run(tmp_path / "a", [4, 2], extra={"time": 3, "left_out": [], "per_client": {"test": 1}})
    clean, text = Page([run]).source, (run / "metrics.jsonl").read_text()
    (run / "summary.json").write_text('{"rou')
    (run / "metrics.jsonl").write_text(text + '\n{"round": 3, "te', encoding="utf-8-sig", newline="\r\n")
    assert Page([run]).source == clean
    assert "summary.json is left out" in caplog.text and "lines of" not in caplog.text
    (run / "metrics.jsonl").write_text(text + '{"round": 3,}\n')
    assert Page([run]).source == clean
    assert caplog.text.count("1 of the 3 lines of") == 1
    with pytest.raises(InputError, match=r"ends in \.html"):
        write_report([run], run / "job.yaml")
    (run / "metrics.jsonl").write_text("round,loss\n1,4\n")
    with pytest.raises(InputError, match="has no round in it"):
        Page([run])


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5), st.booleans())
def test_any_values_fit_an_axis_and_a_histogram(values, whole):
    axis = charts.ChartAxis(values, 10, 90, whole)
    assert all(10 <= at <= 90 for at in [*map(axis.place, values), *(at for at, _ in axis.ticks)])
    assert len(axis.ticks) <= 7
    assert sum(bar["count"] for bar in charts.Histogram(values, "x").bars) == len(values)


def test_a_chart_in_steps_holds_each_value_and_its_band_until_the_next_point():
    points = [charts.CurvePoint(0, 1, 1, 1), charts.CurvePoint(10, 0.5, 0, 1)]
    [drawn] = charts.LineChart({0: points}, "days", y_covers=(0, 1), steps=True).curves
    assert drawn["line"] == "46.0,8.0 326.0,8.0 326.0,96.0"
    assert drawn["band"] == "46.0,8.0 326.0,8.0 326.0,8.0 326.0,184.0 326.0,8.0 46.0,8.0"
