import zipfile
from datetime import date, datetime, time, timedelta

import pytest
from openpyxl import Workbook
from openpyxl.xml.constants import SHARED_STRINGS

from workflow.common.errors import InputError
from workflow.features.batches.rows import Row, read_file

MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'


def workbook(*rows):
    book = Workbook()
    for row in rows:
        book.active.append(row)
    return book


@pytest.fixture
def read(tmp_path):
    def read(book, options=None, **parts):
        """`parts` replaces the sheet's or the strings' XML, for what Excel writes and openpyxl does not."""
        path = tmp_path / "rows.xlsx"
        book.save(path)
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        if "sheet" in parts:
            members["xl/worksheets/sheet1.xml"] = (
                f"<worksheet {MAIN}><sheetData>{parts['sheet']}</sheetData></worksheet>"
            )
        if "strings" in parts:
            members["xl/sharedStrings.xml"] = f"<sst {MAIN}>{parts['strings']}</sst>"
            entry = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{SHARED_STRINGS}"/></Types>'
            members["[Content_Types].xml"] = members["[Content_Types].xml"].decode().replace("</Types>", entry)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        with read_file(path, **options or {}) as rows:
            return list(rows)

    return read


def test_a_sheet_gives_the_same_tasks_as_its_csv(read, tmp_path):
    book = workbook(["Refunds"], [], [None, "Input", "Order ID"], [None, "退款\n谢谢", "007"], [], [None, "Hello", 8])
    book.active.merge_cells("A1:C2")
    (tmp_path / "rows.csv").write_text('Refunds\n\ninput,order_id\n"退款\n谢谢",007\nHello,8\n', encoding="utf-8")
    with read_file(tmp_path / "rows.csv") as rows:
        assert read(book) == list(rows)


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (123456789012345, "General", "123456789012345"),
        (0.1 + 0.2, "General", "0.3"),
        (0.00001, "General", "0.00001"),
        (7, "00000", "00007"),
        (-12.5, "0.00", "-12.50"),
        (0.0999999999999943, "General", "0.1"),
        (0.0999999999767169, "0.00", "0.10"),
        (5.55111512312578e-17, '"$"#,##0.00', "0"),
        (1.23456789012345e-10, "General", "0.000000000123456789012345"),
        (-2.5, "#,##0.00_);[Red](#,##0.00)", "-2.5"),
        (0, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "0"),
        (-7, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "-7"),
        (1234.5, '#\\ ##0.00\\ "zł"', "1234.5"),
        (-1234.5, "#,##0.00\\ [$€-407];\\-#,##0.00\\ [$€-407]", "-1234.5"),
        (12, '"R$" #,##0.00', "12"),
        (1041, "@", "1041"),
        (123456789012, "0.00E+00", "123456789012"),
        (0.375, "# ?/8", "0.375"),
        (0.75, "# ?/?", "0.75"),
        (1234.5, '"$"#,##0.00', "1234.5"),
        (0.15, "0%", "15%"),
        (1, "0%", "100%"),
        (True, "General", "TRUE"),
        (date(2025, 3, 4), "m/d/yy", "2025-03-04"),
        (datetime(2025, 3, 4, 9, 30), "d-mmm", "2025-03-04 09:30:00"),
        (time(9, 30), "h:mm", "09:30:00"),
        (timedelta(hours=30), "[h]:mm:ss", "30:00:00"),
    ],
)
def test_numbers_and_dates_become_plain_text(read, value, number_format, text):
    book = workbook(["input"], [value])
    book.active["A2"].number_format = number_format
    assert read(book)[0].input == text


@pytest.mark.parametrize(
    ("value", "number_format", "cause"),
    [
        (1234567890123456789, "General", "more than 15 digits"),
        (10**9, "yyyy-mm-dd", "is not one"),
        ("=1+1", "General", "never calculated"),
        ("#REF!", "General", "spreadsheet error"),
    ],
)
def test_a_cell_with_no_sure_text_is_refused(read, value, number_format, cause):
    book = workbook(["input", "order"], ["Refund", value])
    book.active["B2"].number_format = number_format
    with pytest.raises(InputError, match=f"line 2: the cell B2 .*{cause}"):
        read(book)


def test_shared_strings_and_calculated_formulas_are_read_as_excel_shows_them(read):
    rows = read(
        workbook(["x"]),
        strings="<si><t>input</t></si><si><t>n</t></si><si><t>blank</t></si>"
        "<si><r><t>退款_x000D_\n</t></r><r><t>_x005F_x0041_</t></r><rPh><t>tui kuan</t></rPh></si>",
        sheet='<row><c t="s"><v>0</v></c><c t="s"><v>1</v></c><c t="s"><v>2</v></c></row>'
        '<row><c t="s"><v>3</v></c><c><f>1+1</f><v>2.0</v></c><c t="str"><f>""</f><v></v></c></row>',
    )
    assert rows == [Row(2, rows[0].id, "退款\n_x0041_", None, {"n": "2"})]


def test_a_hidden_row_is_neither_run_nor_dropped(read):
    book = workbook(["input"], ["a"], ["b"])
    book.active.row_dimensions[3].hidden = True
    with pytest.raises(InputError, match=r"line 3: the row is hidden.*--hidden-rows skip"):
        read(book, {"skip_bad_rows": True})
    assert [len(read(book, {"hidden_rows": choice})) for choice in ("skip", "run")] == [1, 2]


def test_only_a_column_of_mixed_currencies_keeps_them(read):
    book = workbook(["input", "fee", "price"], *[["a", 5, 1500]] * 3)
    for row, price in enumerate(["[$¥-411]#,##0", '"$"#,##0', "#,##0\\ [$CHF]"], 2):
        book.active.cell(row, 2).number_format, book.active.cell(row, 3).number_format = '"$"#,##0', price
    assert [row.context for row in read(book)] == [
        {"fee": "5", "price": each} for each in ("¥1500", "$1500", "CHF 1500")
    ]


def test_a_misspelt_header_on_the_open_sheet_does_not_run_another(read):
    book = workbook(["id", "inputs"], ["t2", "new"])
    book.create_sheet("Jan").append(["id", "input"])
    book["Jan"].append(["t1", "old"])
    with pytest.raises(InputError, match=r"opens on the sheet 'Sheet'.*--sheet 'Jan'"):
        read(book)
    with pytest.raises(InputError, match="one of: 'Sheet', 'Jan'"):
        read(book, {"sheet": "Feb"})
    assert [row.input for row in read(book, {"sheet": "jan"})] == ["old"]


def test_an_ignored_column_may_hold_anything(read):
    book = workbook(["input", "notes"], ["a", "=1+1"], ["b", None], ["c", "#REF!"])
    book.active.merge_cells("B2:B3")
    assert [(row.input, row.context) for row in read(book, {"ignore_columns": ["notes"]})] == [(x, {}) for x in "abc"]


def test_a_value_merged_over_several_rows_is_refused(read):
    book = workbook(["input", "tenant"], ["a", "acme"], ["b"])
    book.active.merge_cells("B2:B3")
    with pytest.raises(InputError, match="B2:B3 are merged"):
        read(book)


def test_the_one_visible_sheet_with_the_header_is_read(read):
    book = workbook(["Read me first"])
    for name in ("March", "April"):
        sheet = book.create_sheet(name)
        sheet.append(["input"])
        sheet.append([name])
    with pytest.raises(InputError, match="several sheets: 'March', 'April'"):
        read(book)
    book["March"].sheet_state = "hidden"
    assert [row.input for row in read(book)] == ["April"]


def test_an_empty_damaged_or_inflated_workbook_is_refused(read):
    with pytest.raises(InputError, match="no rows"):
        read(workbook())
    with pytest.raises(InputError, match="damaged"):
        read(workbook(), sheet="<row>")
    with pytest.raises(InputError, match="unpacks to over"):
        read(workbook(), sheet=" " * 51_000_000)
