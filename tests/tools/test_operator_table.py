from tools import operator_table


def test_the_page_is_current():
    written = operator_table.PAGE.read_text()
    assert written == operator_table.page(), "run `python -m tools.operator_table`"
