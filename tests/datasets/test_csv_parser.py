import csv
import io

from hypothesis import given, settings
from hypothesis import strategies as st

from fedloom.datasets.csv_parser import Dialect


@settings(max_examples=500)
@given(st.text('aé,; "\n', min_size=1, max_size=30), st.sampled_from(",; "), st.booleans())
def test_rows_and_faults_are_those_that_pythons_csv_module_finds(text, separator, skip_spaces):
    skip_spaces = skip_spaces or separator == " "
    dialect = Dialect(separator, skip_spaces)
    text = dialect.tidy(text)
    expected = []
    is_faulty = False
    try:
        for cells in csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=skip_spaces, strict=True):
            expected.append(cells or [""])
    except csv.Error:
        is_faulty = True

    rows, rest = dialect.find_rows(text)
    assert [cells or [""] for cells in dialect.split(rows)] == expected
    assert bool(rest) == is_faulty
