import gzip

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cumulantnet import CumulantNetError
from cumulantnet.runtime.io.data_files import read_dataset
from cumulantnet.runtime.io.dataset import Reading

CLEAN = "länge,mass,Species\n5.1,1234.5,bär\n-0.25,987,bär\n7,15000.75,old elk\n6.5,0.001,old elk\n"
SAMPLES = [[5.1, 1234.5], [-0.25, 987], [7, 15000.75], [6.5, 0.001]]
HEADER, *ROWS = CLEAN.splitlines()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def lines(*rows):
    return "\n".join(rows) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **reading):
        path = tmp_path / "table.dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dataset(path, Reading(**reading))

    return read


SAME_TABLE = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "quoted decimal commas": lines(*('"' + row.replace(";", '","') + '"' for row in GERMAN.splitlines())),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("15000.75", '"15,000.75"'),
    "german thousands": GERMAN.replace("1234,5", "1.234,5").replace("15000", "15\u00a0000"),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "exponents": GERMAN.replace("0,001", "1,00E-03"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "decomposed accents": CLEAN.replace("ä", "a\u0308"),
    "gzip": gzip.compress(CLEAN.encode()),
    "no last line end": CLEAN.strip(),
    "separator line": "sep=;\n" + GERMAN,
    "title": "Animals of 2024\n\n" + CLEAN,
    "padded title": "Animals;;\nYear;2024;\n;;\n" + GERMAN,
    "title with commas": "Animals, weighed, in spring\n" + CLEAN,
    "comments": lines("# one, two, three", HEADER, *ROWS[:2], "# later", *ROWS[2:]),
    "header as a comment": "# " + CLEAN,
    "footnote": CLEAN + "\nSource: the zoo\n",
    "blank rows": lines("", HEADER, "", ROWS[0], ",,", "  ", *ROWS[1:], ",,"),
    "repeated header": lines(HEADER, *ROWS[:2], "\ufeff" + HEADER, *ROWS[2:]),
    "stray spaces": CLEAN.replace(",", " , ").replace("\n", " \n").replace("old elk", "old  elk", 1),
    "empty columns": lines(*(f",{row},," for row in CLEAN.splitlines())),
    "pandas index": lines("," + HEADER, *(f"{index},{row}" for index, row in enumerate(ROWS))),
    "row names of R": lines(HEADER, *(f'"{index}",{row}' for index, row in enumerate(ROWS, 1))),
    "upper case": CLEAN.replace("Species", "SPECIES"),
}


@pytest.mark.parametrize("label", ["species", None])
@pytest.mark.parametrize("form", SAME_TABLE)
def test_a_table_reads_the_same_however_it_was_saved(read, form, label):
    if form == "title with commas" and label is None:
        with pytest.raises(CumulantNetError, match="row 2, column 1"):
            read(SAME_TABLE[form])
        return
    dataset = read(SAME_TABLE[form], label=label)
    assert dataset.samples.tolist() == SAMPLES
    assert dataset.labels.tolist() == [0, 0, 1, 1]
    assert dataset.class_names == ("bär", "old elk")
    assert dataset.input_names == ("länge", "mass")


@pytest.mark.parametrize(
    ("form", "note"),
    [
        ("title", "skipped row 1"),
        ("footnote", "skipped row 7"),
        ("repeated header", "skipped row 4"),
        ("pandas index", "column 1 has no heading"),
        ("windows", "cp1252"),
    ],
)
def test_what_is_skipped_or_guessed_is_reported(read, form, note):
    assert note in " ".join(read(SAME_TABLE[form], label="species").notes)
    assert read(CLEAN, label="species").notes == ()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("987", ""), r"row 3, column 2 \('mass'\): the value is missing"),
        (CLEAN.replace("987", "NaN"), "row 3, column 2 .* missing"),
        (CLEAN.replace("987", "inf"), "row 3, column 2 .* not a finite number"),
        (CLEAN.replace("987", "1e999"), "row 3, column 2 .* not a finite number"),
        (CLEAN.replace("987", "9_87"), "row 3, column 2"),
        (CLEAN.replace("987", "987 g"), "row 3, column 2"),
        (CLEAN.replace("5.1", "#DIV/0!"), "row 2, column 1"),
        (CLEAN.replace("5.1,1234.5", "NA,NA"), "row 2, column 1"),
        (CLEAN.replace("987,bär", "987,"), "row 3, column 3 .* label is missing"),
        (CLEAN.replace("987,bär", "987,NA"), "row 3, column 3 .* if .NA. is a class"),
        (CLEAN.replace("987", "98,7"), "row 3, column 4: 'bär' lies outside"),
        (CLEAN.replace("987,bär", '987,"bär'), "row 3 opens a quotation mark"),
        (CLEAN + "6.5\n", "row 6, column 2"),
        (CLEAN + "18.35,17222.251,Total\n", "row 6, column 3 .* summary"),
        (lines(HEADER, ROWS[0], "see below", *ROWS[1:]), "row 3, column 1"),
        (lines(HEADER, "cm,g,", *ROWS), "row 2, column 1"),
        (GERMAN.replace("6,5", "6.5"), "row 5, column 1 .* decimal comma"),
        ("a;b;label\n1.234;5;x\n2.500;6;y\n", "row 2, column 1 .* 1.234 or 1234; pass --decimal"),
        ("NA,NA,x\n1,2,x\n3,4,y\n", "row 1, column 1: the value is missing"),
        ("x,1\nx,1,2\ny,3,4\ny,5,6\n", "row 1, column 3: the value is missing"),
        ("a,name,kind\n1,p,x\n2,q,y\n", "could be in column 2 .* or column 3"),
        ("a,name,label\n1,p,x\n2,q,y\n", "row 2, column 2 .* --ignore 2"),
        (lines("a,label", *(f"1,{row / 7}" for row in range(50))), "50 different values"),
        (HEADER, "no rows of numbers"),
        ("", "empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "no CSV"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut off"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(read, content, message):
    with pytest.raises(CumulantNetError, match=f"table.dat: .*{message}"):
        read(content)


def test_a_fault_far_down_the_file_is_found(read):
    with pytest.raises(CumulantNetError, match="row 1002, column 2"):
        read("a,b,label\n" + "1,2,x\n" * 1000 + "1,,y\n")


def test_the_decimal_mark_comes_from_any_cell_that_shows_it_or_from_the_option(read):
    unclear = "a;b;label\n1.234;5;x\n2.500;6;y\n"
    assert read(unclear, decimal=".").samples[0, 0] == 1.234
    assert read(unclear, decimal=",").samples[0, 0] == 1234
    assert read(unclear + "1;0,5;y\n").samples[0, 0] == 1234
    assert read(unclear + "1;0.5;y\n").samples[0, 0] == 1.234
    assert read(unclear.replace(";", ",")).samples[0, 0] == 1.234


@pytest.mark.parametrize("label", ["3", "-1"])
def test_a_table_without_a_header(read, label):
    dataset = read("  1.5  2  10\n  3.5\t4  9\n 5 6 1.0e+01\n", label=label)
    assert dataset.samples.tolist() == [[1.5, 2], [3.5, 4], [5, 6]]
    assert (dataset.class_names, dataset.labels.tolist(), dataset.input_names) == (
        ("9", "10"),
        [1, 0, 1],
        None,
    )


@pytest.mark.parametrize("header", ["0,1,2", "400,410,Class"])
def test_a_header_of_numbers_is_not_a_sample(read, header):
    dataset = read(f"{header}\n0.5,1.5,0\n2.5,3.5,1\n", label="3")
    assert dataset.samples.tolist() == [[0.5, 1.5], [2.5, 3.5]]
    assert "row 1 is taken for the header" in dataset.notes[0]


def test_wavelengths_beside_the_name_of_the_classes_are_a_header(read):
    dataset = read("400,410,420,species\n" + "0.1,0.2,0.3,oak\n0.3,0.4,0.5,elm\n" * 5)
    assert (dataset.class_names, dataset.input_names) == (("elm", "oak"), ("400", "410", "420"))


@pytest.mark.parametrize(
    ("table", "note", "header", "first_sample"),
    [
        ("0,1\n10.5,20.5\n30.5,40.5\n", "row 1 is taken for a sample", 1, [10.5, 20.5]),
        ("# spectra\n400,410\n1,2\n3,4\n", "row 2 is taken for a sample", 2, [1, 2]),
        ("0,1,2\n0.5,1.5,2.5\n3.5,1.5,0.5\n", "row 1 is taken for the header", 0, [0, 1, 2]),
    ],
)
def test_a_guess_about_the_first_row_is_told_and_can_be_overruled(read, table, note, header, first_sample):
    assert note in read(table, separator=",").notes[0]
    dataset = read(table, header=header, separator=",")
    assert dataset.samples[0].tolist() == first_sample
    assert "is taken" not in " ".join(dataset.notes)


def test_a_faulty_first_sample_does_not_pass_for_a_header_unsaid(read):
    assert "'oak' is also a value" in read("5 cm,oak\n6,oak\n7,elm\n").notes[0]


@pytest.mark.parametrize(
    ("table", "other", "name", "first_sample"),
    [
        ("5 120\toak\n7 130\telm\n", "\t", "tab", [5120]),
        ("5 120\t7 130\n6 140\t8 150\n", " ", "space", [5, 120, 7, 130]),
        ("weight\n1,5\n2,5\n", "", "none", [1.5]),
        ("1 234,5 678\n2 345,6 789\n", " ", "space", [1, 234.5, 678]),
    ],
)
def test_a_separator_that_could_be_another_is_asked_for(read, table, other, name, first_sample):
    with pytest.raises(CumulantNetError, match=f"row . may hold .* --separator {name}"):
        read(table)
    told = read(table, separator=other)
    assert told.samples[0].tolist() == first_sample
    assert "--separator" not in " ".join(told.notes)


@pytest.mark.parametrize("form", SAME_TABLE)
def test_a_plain_separator_gets_no_note(read, form):
    assert "--separator" not in " ".join(read(SAME_TABLE[form], label="species").notes)


def test_hundreds_of_lines_above_the_header(read):
    assert read("# gain 3; offset 4\n" * 300 + CLEAN).samples.tolist() == SAMPLES
    assert read("gain;3\n" * 300 + CLEAN, header=301).samples.tolist() == SAMPLES


def houses(**more):
    """Thirty rows in two sorted classes, after these columns."""
    rng = np.random.default_rng(1)
    columns = more | {"area": rng.integers(40, 200, 30), "rooms": rng.integers(1, 7, 30), "kind": sorted("xy" * 15)}
    return lines(*(",".join(map(str, row)) for row in [columns, *zip(*columns.values(), strict=True)]))


def test_true_and_false_are_one_and_zero(read):
    table = "a,old,new,kind\n2,True,FALSE,x\n3,false,TRUE,y\n"
    assert read(table).samples.tolist() == [[2, 1, 0], [3, 0, 1]]
    assert read(table, targets=["old"], ignore=["kind"]).targets.tolist() == [[1], [0]]
    assert read(table, ignore=["kind"]).labels is None
    assert read(table, ignore=["kind", "old"]).class_names == ("FALSE", "TRUE")


@pytest.mark.parametrize("name", ["Total", "Gesamt:", "", "all houses"])
@pytest.mark.parametrize("reading", [{"label": "kind"}, {"targets": ["area"], "ignore": ["kind"]}])
def test_a_row_of_totals_is_refused(read, name, reading):
    table = houses()
    totals = "{:g},{:g},".format(*read(table).samples.sum(0)) + name + "\n"
    for spoilt, row in ((table + totals, 32), (table.replace("\n", "\n" + totals, 1), 2)):
        with pytest.raises(CumulantNetError, match=f"row {row}\\b.*(summary|totals|label is missing)"):
            read(spoilt, **reading)


def test_subtotals_are_refused_but_not_a_class_or_a_name_with_such_a_word(read):
    table = "a,b,kind\n1,5,x\n2,6,x\n{},11,x Total\n4,7,average\n5,8,average\n"
    with pytest.raises(CumulantNetError, match=r"row 4, .* summary"):
        read(table.format(3))
    assert len(read(table.format(9)).samples) == 5


@pytest.mark.parametrize(
    "column",
    [
        {"id": range(30)},
        {"PassengerId": range(900, 0, -30)},
        {"patient_no": [f"P{number}" for number in range(30)]},
        {"Sample": range(101, 131)},
        {"": [*range(15), *range(15)]},
    ],
)
def test_a_column_that_names_the_rows_is_left_out(read, column):
    dataset = read(houses(**column))
    assert dataset.input_names == ("area", "rooms") and "--keep 1" in dataset.notes[0]


def test_a_counter_is_an_input_only_if_it_is_harmless_or_asked_for(read):
    table = houses(day=range(30))
    for spelt in (table, table.partition("\n")[2]):
        with pytest.raises(CumulantNetError, match=r"counts the rows; pass --ignore 1, or --keep 1"):
            read(spelt)
        assert read(spelt, keep=["1"]).samples[:, 0].tolist() == list(range(30))
    assert read(table, targets=["area"], ignore=["kind"]).input_names == ("day", "rooms")
    assert read(houses(id=range(30)), inputs=["id", "area"]).input_names == ("id", "area")
    assert read(houses(NO=np.arange(30) / 7, site_id=[1, 2] * 15)).input_names == ("NO", "site_id", "area", "rooms")


@pytest.mark.parametrize(
    ("cell", "advice"),
    [
        *[(date, "is a date") for date in ("2024-03-01", "1.3.2024", "3/1/24", "1 Mar 2024", "12:30")],
        *[(amount, "take off its unit") for amount in ("5 cm", "12%", "$3.50")],
        ("red", "a column of 0 and 1"),
        ("", "missing"),
    ],
)
def test_the_advice_fits_the_cell(read, cell, advice):
    with pytest.raises(CumulantNetError, match=rf"row 2, column 1 \('extra'\): .*{advice}.* --ignore 1"):
        read(houses(extra=[cell] * 30), label="kind")


@pytest.mark.parametrize("separator", "\t|;")
def test_points_that_may_mark_thousands_are_asked_about(read, separator):
    table = "a,b\n912,1\n5.886,2\n".replace(",", separator)
    with pytest.raises(CumulantNetError, match=r"5\.886 or 5886; pass --decimal"):
        read(table)
    assert read(table, decimal=",").samples[1, 0] == 5886


def test_quotes_are_no_part_of_a_class_name(read):
    assert read("a,label\n1,'oak'\n2,oak\n3,\u201celm\u201d\n4,o'clock\n").class_names == ("elm", "o'clock", "oak")


def test_a_coordinate_named_y_is_not_taken_for_labels(read):
    assert read("x,y\n0.5,1.5\n2.5,3.5\n").labels is None
    assert read("x,y\n0.5,1\n2.5,0\n").labels.tolist() == [1, 0]
    assert read("x,y,class\n1,2,0\n3,4,1\n").input_names == ("x", "y")


def test_odd_labels_stay_apart(read):
    dataset = read("label,a\n#f00,1\nAa,2\naa,3\n1.10,4\n1.1,5\nNone,6\n")
    assert dataset.class_names == ("#f00", "1.1", "1.10", "Aa", "None", "aa")
    assert "'Aa' and 'aa' look alike" in " ".join(dataset.notes)


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        ("cp1251", ("да", "нет")),
        ("cp1251", ("лошадь", "медведь", "собака")),
        ("cp850", ("est", "está")),
        ("cp1252", ("año", "niño")),
        ("cp1252", ("chêne", "hêtre")),
        ("cp1252", ("não", "sim")),
        ("cp932", ("いいえ", "はい")),
        ("utf-16", ("a", "é")),
    ],
)
def test_an_encoding_is_found_and_the_classes_are_shown(read, encoding, classes):
    dataset = read(lines("a,label", *(f"1,{name}" for name in classes)).encode(encoding))
    assert dataset.class_names == classes
    assert all(repr(name) in dataset.notes[-1] for name in classes)


def test_an_encoding_can_be_given(read):
    content = "a,label\n1,kočka\n2,kůň\n".encode("cp1250")
    assert read(content, encoding="windows-1250").class_names == ("kočka", "kůň")
    for encoding, message in [("utf-8", "no CSV, .* in utf-8"), ("klingon", "unknown"), ("hex", "unknown")]:
        with pytest.raises(CumulantNetError, match=message):
            read(content, encoding=encoding)


def test_a_guessed_code_page_does_not_merge_classes(read):
    content = "Größe,Länge,label\n1,2,Bär\xa0\n3,4,Bär\n5,6,Käfer\n".encode("cp1252")
    with pytest.raises(CumulantNetError, match=r"one class if the file is cp1252.* --encoding"):
        read(content)
    assert read(content, encoding="cp1252").class_names == ("Bär", "Käfer")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_come_last(read, encoding):
    assert read(("a,label\n" + "1.25,plain\n" * 30_000 + "2,bär\n").encode(encoding)).class_names == ("bär", "plain")


@pytest.mark.parametrize("name", ["BMI", "PAR1", "ID3", "MZ", "OTTO"])
def test_a_first_column_may_be_named_like_a_binary_format(read, name):
    assert read(f"{name},b\n1,2\n3,4\n").input_names == (name, "b")


def test_measurements_are_not_taken_for_classes(read):
    values = np.random.default_rng(0).normal(150, 60, 500).round()
    table = lines("a,target", *(f"1,{value}" for value in values))
    with pytest.raises(CumulantNetError, match="look like measurements; for regression pass --target"):
        read(table)
    assert "--target" in read(table, label="target").notes[0]
    assert "--target" not in str(read(table, classes_are_known=True).notes)
    assert "--target" not in str(read(lines("a,target", *(f"1,{row % 100}" for row in range(300)))).notes)


def test_columns_are_chosen_by_name(read):
    table = "id,b,note,A,kind\n1,10,fine,20,x\n2,30,,40,y\n"
    assert read(table, label="kind", ignore=["ID", "3"]).samples.tolist() == [[10, 20], [30, 40]]
    assert read(table, label="kind", inputs=["a", "b"]).samples.tolist() == [[20, 10], [40, 30]]
    with pytest.raises(CumulantNetError, match="input 'c' is missing"):
        read(table, label="kind", inputs=["a", "c"])
    with pytest.raises(CumulantNetError, match="'sort' is no column: the columns are 'id', 'b'"):
        read(table, label="sort")
    with pytest.raises(CumulantNetError, match=r"could be column 2 .* or column 3"):
        read("a,Kind,KIND\n1,0,1\n", label="kind")


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    rows=st.integers(1, 4).flatmap(
        lambda width: st.lists(st.lists(st.floats(-1e12, 1e12), min_size=width, max_size=width), min_size=1, max_size=6)
    ),
    dialect=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " ."]),
    has_header=st.booleans(),
    label_first=st.booleans(),
)
def test_numbers_survive_every_dialect(tmp_path_factory, rows, dialect, has_header, label_first):
    separator, mark = dialect
    table = [[*(f"{value:.17e}".replace(".", mark) for value in row), "ab"[i % 2]] for i, row in enumerate(rows)]
    table = [[*"pqrs"[: len(rows[0])], "kind"]] * has_header + table
    path = tmp_path_factory.getbasetemp() / "dialect.csv"
    path.write_text(lines(*(separator.join(row[-1:] + row[:-1] if label_first else row) for row in table)))
    dataset = read_dataset(path)
    np.testing.assert_array_equal(dataset.samples, rows)
    assert dataset.labels.tolist() == [index % 2 for index in range(len(rows))]
