"""PDF, docx and HTML: the text that they give, and what is refused."""

import concurrent.futures
import random
import subprocess
import time
from pathlib import Path

import pytest

from support.documents import (
    ENDLESS_PDF,
    SCAN,
    SOURCES,
    check_contract,
    docx_of,
    drawn,
    make_with_office_and_tex,
    paragraph,
    pdf_of,
    printed,
    turned,
)
from support.probe import make_case
from support.processes import Server, children, only_error, run, wait_until
from support.schemas import check_own
from support.status_page import chromium

LATEX_PDF = (SOURCES / "latex.pdf").read_bytes()
DOCX = (SOURCES / "libreoffice.docx").read_bytes()


@pytest.fixture(scope="module")
def server(probe_model):
    with Server(probe_model) as running:
        yield running


def extract(server, name, content, **more):
    return server.client.post("/extract", params={"name": name} | more, content=content)


def read(server, name, content, warning=None, **more):
    response = extract(server, name, content, **more)
    assert response.status_code == 200, response.text
    document = check_own("Document", response.json())
    assert [warning in each for each in document["warnings"]] == ([True] if warning else [])
    return document["prompt"].removeprefix(f"{name}:\n").removesuffix("\n\n")


def refusal(server, name, content):
    response = extract(server, name, content)
    assert response.status_code == 400, response.text
    assert name in (message := response.json()["error"]["message"])
    return message


def check_made_files(server, folder):
    for name in ("latex.pdf", "libreoffice.pdf"):
        text = read(server, name, (folder / name).read_bytes())
        check_contract(text, is_pdf=True)
        assert "winter comes.^1\n" in text
        assert "1 Ice closes the harbour in December." in text
    text = read(server, "a.docx", (folder / "libreoffice.docx").read_bytes())
    check_contract(text, is_pdf=False)
    assert "winter comes.[footnote 1]\n" in text
    assert text.split("Halvorsen.\n\n")[1].split("\n\n") == [
        "4. Term",
        "4.1 Notice takes sixty days.",
        "4.2 It is given",
        "(i) by letter, or",
        "(ii) by hand.",
        "5. Law",
        "5.1 Norway's law applies.",
        "[footnote 1] Ice closes the harbour in December.",
        "[header] Confidential draft",
    ]


def test_files_from_libreoffice_and_latex_give_their_text_in_order(server):
    check_made_files(server, SOURCES)


@pytest.mark.long
def test_so_do_those_that_this_machine_makes(server, tmp_path):
    make_with_office_and_tex(tmp_path)
    check_made_files(server, tmp_path)


def test_a_web_page_and_a_browsers_print_of_it(server):
    html = (SOURCES / "contract.html").read_text()
    check_contract(read(server, "a.html", html.encode()), is_pdf=False)
    hebrew = "שלום עולם"
    with chromium() as browser:
        check_contract(read(server, "a.pdf", printed(browser, html)), is_pdf=True)
        assert hebrew in read(server, "a.pdf", printed(browser, f"<p dir=rtl>{hebrew}"))


def test_the_contents_decide_when_the_name_does_not(server):
    for content in (LATEX_PDF, DOCX, (SOURCES / "contract.html").read_bytes()):
        check_contract(read(server, "download", content), is_pdf=content is LATEX_PDF)
    check_contract(read(server, "Lease v1.2", DOCX), is_pdf=False)
    assert "unpack it" in refusal(server, "both.zip", DOCX)
    assert read(server, "page.php", b"<html><b>x") == "<html><b>x"


@pytest.mark.parametrize(
    ("page", "text"),
    [
        (
            drawn("Name:") + drawn("Date:", y=686) + drawn("Void if altered.", y=600)
            + drawn("Ingrid", x=90) + drawn("1 May", x=90, y=686),
            "Name: Ingrid\nDate: 1 May\nVoid if altered.",
        ),
        (
            drawn("Late") + drawn("fee", y=688) + drawn("5%", x=200) + drawn("Tax", y=670)
            + drawn("9%", x=200, y=670),
            "Late fee\t5%\nTax\t9%",
        ),
        (drawn("Twice drawn") + drawn("Twice drawn", x=50.3), "Twice drawn"),
        (drawn("T", y=680, size=40) + drawn("he rent is 10", x=75, y=702), "The rent is 10"),
        (drawn("1", size=32) + drawn("The rent is 10", x=75), "1 The rent is 10"),
        (
            drawn("Sums over the years") + turned("1250", 100, 300) + turned("9800", 112, 300),
            "Sums over the years\n1250 9800",
        ),
        (
            turned("Item", 100, 100) + turned("Unit price", 100, 200)
            + turned("Walnuts", 112, 100) + turned("1,250", 112, 200),
            "Item\tUnit price\nWalnuts\t1,250",
        ),
        (
            turned("Item", 112, 700, -1) + turned("Unit price", 112, 600, -1)
            + turned("Walnuts", 100, 700, -1) + turned("1,250", 100, 600, -1),
            "Item\tUnit price\nWalnuts\t1,250",
        ),
    ],
    ids=["form", "first cell wraps", "overprint", "drop cap", "big number", "labels", "up", "down"],
)  # fmt: skip
def test_a_pdfs_layout(server, page, text):
    assert read(server, "a.pdf", pdf_of(page)) == f"[page 1]\n{text}"


def test_a_scanned_page_among_others_is_marked_and_reported(server):
    content = pdf_of(drawn("Terms"), SCAN + drawn("Scanned by a phone"), "")
    text = read(server, "a.pdf", content, warning="pages 2, 3")
    assert text.count("could not be read") == 2


def test_so_is_a_photograph_with_little_text(server):
    content = pdf_of("q 460 0 0 350 60 400 cm /I Do Q\n" + drawn("1"))
    assert read(server, "a.pdf", content, warning="large picture") == "[page 1]\n1\n[picture]"


NUMBERING = (
    '<abstractNum abstractNumId="7"><lvl ilvl="0"><start val="1"/><numFmt val="upperRoman"/>'
    '<lvlText val="Article %1"/></lvl><lvl ilvl="1"><start val="1"/><numFmt val="decimalZero"/>'
    '<isLgl/><lvlText val="%1.%2"/></lvl></abstractNum>'
    '<num numId="1"><abstractNumId val="7"/></num>'
    '<num numId="2"><abstractNumId val="7"/><lvlOverride ilvl="0"><startOverride val="9"/>'
    "</lvlOverride></num>"
)
STYLES = (
    '<style styleId="A"><pPr><numPr><numId val="1"/></numPr><outlineLvl val="0"/></pPr></style>'
    '<style styleId="B"><basedOn val="A"/></style>'
    '<style styleId="Out"><rPr><strike/></rPr></style>'
    '<style styleId="Up"><rPr><vertAlign val="superscript"/></rPr></style>'
    '<style styleId="Note"><basedOn val="Up"/></style>'
)
GONE = "<rPr><del/></rPr>"


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (
            paragraph("One", '<pStyle val="B"/>')
            + f'<p><pPr><pStyle val="A"/>{GONE}</pPr><del><r><delText>x</delText></r></del></p>'
            + paragraph("Two", '<pStyle val="A"/>')
            + paragraph("Sub", '<numPr><ilvl val="1"/><numId val="1"/></numPr>')
            + 2 * paragraph("Anew", '<numPr><numId val="2"/></numPr>'),
            "# Article I One\n\n# Article II Two\n\n2.01 Sub\n\nArticle IX Anew\n\nArticle X Anew",
        ),
        (
            paragraph("joi", GONE) + "<p><moveFrom><r><t>old</t></r></moveFrom><ins><r><t>ned</t>"
            "</r></ins><r><t> </t></r><r><rPr><strike/></rPr><t>10</t></r><r><rPr><vanish/></rPr>"
            '<t>x</t></r><r><rPr><vertAlign val="superscript"/><strike val="0"/></rPr><t>2</t></r>'
            "<r><instrText>PAGE</instrText></r></p>",
            "joined ~~10~~^2",
        ),
        (
            f'<tbl><tr><tc><tcPr><gridSpan val="2"/></tcPr>{paragraph("a")}{paragraph("b")}</tc>'
            f"<sdt><sdtContent><tc>{paragraph('c')}</tc></sdtContent></sdt></tr>"
            f"<tr><trPr><del/></trPr><tc>{paragraph('x')}</tc></tr></tbl>",
            "| a b |  | c |",
        ),
        (
            f"<p><r><t>a</t><AlternateContent><Choice><drawing><txbxContent>{paragraph('box')}"
            f"</txbxContent></drawing></Choice><Fallback>{paragraph('box')}</Fallback>"
            '</AlternateContent><commentReference id="3"/></r></p>',
            "a\nbox\n[comment 1]\n\n[comment 1 by Zoë] Why?",
        ),
        (
            '<p><pPr><pStyle val="Out"/></pPr><r><t>30</t></r><r><rPr><strike val="0"/></rPr>'
            '<t>60</t></r><r><rPr><rStyle val="Note"/><strike val="0"/></rPr><t>3</t></r></p>',
            "~~30~~60^3",
        ),
        (
            "<p><oMath><t>P</t><d><e><t>A+B</t></e></d><t>-</t><rad><deg/><e><t>2</t></e></rad>"
            "<t>+</t><rad><deg><t>3</t></deg><e><t>8</t></e></rad><t>+</t><nary><naryPr>"
            '<chr val="∑"/></naryPr><sub><t>i</t></sub><sup/><e><t>x</t></e></nary></oMath></p>',
            "P(A+B)-sqrt(2)+root(3)(8)+∑_(i)x",
        ),
        (
            '<p><r><ddList><result val="1"/><listEntry val="Ohio"/><listEntry val="Texas"/>'
            "</ddList><AlternateContent><Choice><symEx/></Choice><Fallback><t>❌</t></Fallback>"
            "</AlternateContent><ruby><rt><t>やま</t></rt><rubyBase><t>山</t></rubyBase></ruby></r></p>",
            "Texas❌山(やま)",
        ),
    ],
    ids=["numbers", "changes", "table", "box and comment", "styles", "formula", "list and signs"],
)
def test_what_word_stores(server, body, text):
    comments = f'<comment id="3" author="Zoë">{paragraph("Why?")}</comment>'
    content = docx_of(body, numbering=NUMBERING, styles=STYLES, comments=comments)
    assert read(server, "a.docx", content) == text


PICTURE = '<p><r><drawing><docPr descr="a seal"/><blip/></drawing></r></p>'


def test_a_picture_in_a_word_file_is_marked_and_reported(server):
    content = docx_of(paragraph("a") + PICTURE)
    assert read(server, "a.docx", content, warning="1 picture") == "a\n\n[picture: a seal]"


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<h2>A &amp; B</h2>x<sup>2</sup> <del>no</del><ins>yes</ins>", "## A & B\n\nx^2 yes"),
        ("<ol type=a start=26><li><p>x<li>y<ul><li>z</ul></ol>", "z. x\n\naa. y\n  - z"),
        ("<h1></h1><p>a<select><option>b<option selected>c</select>", "#\n\na\nb\n[x] c"),
        ('<head><title/><script src="a/b.js"/></head><p>a<br/>b', "a\nb"),
        (
            "<b style='text-decoration: line-through'>3</b>6<b style='vertical-align: super'>1</b>"
            "<b hidden>9</b><b style='display: none'></b><ruby>山<rt>やま</ruby>",
            "~~3~~6^1[hidden: 9]山(やま)",
        ),
        (
            "<math><msup><mn>10</mn> <mn>2</mn></msup><mfrac><mn>1</mn><msqrt><mn>2</mn></msqrt>"
            "</mfrac><annotation>x</annotation></math>"
            "<svg><text x=1>10</text><text>20</text></svg>",
            "10^(2)(1)/(sqrt(2))\n10\n20",
        ),
        ("<script>$('<script/>'); code()</script>a", "a"),
        ("<table><tr><td rowspan=2>a<td>b<tr><td>c</table>", "| a | b |\n|  | c |"),
        ("<table><tr><td><p>a<p>b</table><pre>1\n  2</pre>", "a\n\nb\n\n1\n  2"),
        (
            "<input type=checkbox checked> <input value=Zoë> <img alt=seal>",
            "[x] Zoë [picture: seal]",
        ),
    ],
)
def test_html(server, html, text):
    assert read(server, "a.html", html.encode()) == text


def test_html_in_every_encoding_that_it_may_be_saved_in(server):
    old_form = '<meta http-equiv=Content-Type content="text/html; charset=ISO-8859-1">'
    for head, encoding in [("", "utf-16"), (old_form, "cp1252"), (old_form, "utf-8-sig")]:
        assert read(server, "a.htm", f"{head}“é” 5 €".encode(encoding)) == "“é” 5 €"
    assert read(server, "a.htm", "<meta charset=gb2312>买方".encode("gbk")) == "买方"
    assert read(server, "a.htm", "é".encode("cp1252"), encoding="cp1252") == "é"
    assert "'encoding' option" in refusal(server, "a.htm", "é ".encode("cp1252"))
    assert read(server, "a.htm", "<meta charset=utf-16>é.".encode()) == "é."
    assert "is not known" in refusal(server, "a.htm", b"<meta charset=runes>")
    read(server, "a.htm", b"<title>Lease</title><script>draw()</script>", warning="has no text")


def test_an_encoding_named_for_other_files_garbles_none_in_utf_8(server):
    for name in ("a.txt", "a.html"):
        assert read(server, name, b"plain", encoding="cp1252") == "plain"
        assert "is UTF-8 text" in extract(server, name, "Zoë".encode(), encoding="cp1252").text


def spoiled(content, marker):
    at = content.index(marker) + len(marker) + 20
    return content[:at] + bytes(40) + content[at + 40 :]


STAMPS = drawn("Envelope ID: " + 12 * "1A2B", y=780) + drawn(7 * "Case 1:23 ", y=765)
REFUSALS = {
    "stamped.pdf": (pdf_of(SCAN + STAMPS), "run OCR"),
    "lost page.pdf": (
        pdf_of(*map(drawn, "abc")).replace(b"7 0 obj\n<< /Type /Page", b"7 0 xxx" + bytes(15)),
        "damaged",
    ),
    "export.doc": (b"\n<html><style>p {}</style>", "save it as .docx"),
    "scan.pdf": (pdf_of(SCAN, SCAN + drawn("2")), "run OCR"),
    "cut.pdf": (LATEX_PDF[:9000], "damaged"),
    "spoiled.pdf": (spoiled(LATEX_PDF, b"stream\n"), "damaged"),
    "error page.pdf": (b"<html>Please log in</html>", "not a PDF"),
    "empty.pdf": (b"", "not a PDF"),
    "scan.docx": (docx_of(PICTURE), "run OCR"),
    "cut.docx": (DOCX[:5000], "damaged"),
    "spoiled.docx": (spoiled(DOCX, b"word/document.xml"), "damaged"),
    "locked.docx": (b"\xd0\xcf\x11\xe0" + bytes(99), "no password"),
    "old.doc": (b"\xd0\xcf\x11\xe0" + bytes(99), "save it as .docx"),
    "sheet.xlsx": (b"PK\x03\x04" + bytes(99), "CSV"),
    "notes.txt": (rb"{\rtf1\ansi caf\'e9}", "RTF"),
    "page.mhtml": (b"MIME-Version: 1.0\n\ncaf=C3=A9", "web archive"),
    "deep.docx": (docx_of("<a>" * 10**6 + "</a>" * 10**6), "nested too deeply"),
    "deep.html": (b"<span>" * 10**6, "nested too deeply"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_file_that_cannot_be_read_is_refused_by_name_with_the_remedy(server, name):
    content, words = REFUSALS[name]
    assert words in refusal(server, name, content)


def test_an_encrypted_pdf(server):
    def encrypted(password):
        command = ["qpdf", "--encrypt", password, "owner", "256", "--", SOURCES / "latex.pdf", "-"]
        return subprocess.check_output(command)

    assert "no password" in refusal(server, "a.pdf", encrypted("secret"))
    check_contract(read(server, "a.pdf", encrypted("")), is_pdf=True)


def test_an_archive_that_expands_without_bound(server):
    assert "expands to more than" in refusal(server, "a.docx", docx_of(paragraph("a"), 600))


def test_random_damage_gives_text_or_a_refusal(server):
    generator = random.Random(0)
    for name, content in 10 * [("a.pdf", LATEX_PDF), ("a.docx", DOCX)]:
        changed = bytearray(content)
        changed[generator.randrange(len(content))] ^= 0x55
        response = extract(server, name, bytes(changed))
        assert response.status_code in (200, 400), response.text
        assert name in response.text


def converters_of(server):
    return [tool for child in children(server.process.pid) for tool in children(child)]


def has_ended(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_pdfs_that_hang_their_converter_hold_nothing_else_up(probe_model):
    case = make_case(300, seed=0)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        with Server(probe_model, "--max-convert-seconds", 3600) as server:
            hanging = [pool.submit(extract, server, "a.pdf", ENDLESS_PDF) for _ in range(8)]
            (tool,) = wait_until(lambda: converters_of(server))
            reply = server.complete(case["prompt"], max_tokens=100)
            assert reply["choices"][0]["text"] == case["answer"]
            assert read(server, "a.txt", b"plain") == "plain"
            assert not any(each.done() for each in hanging)
        wait_until(lambda: has_ended(tool))


def test_a_converter_ends_at_its_time_limit_and_with_a_killed_server(probe_model):
    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        Server(probe_model, "--max-convert-seconds", 2) as server,
    ):
        start = time.monotonic()
        assert "--max-convert-seconds" in refusal(server, "a.pdf", ENDLESS_PDF)
        assert time.monotonic() - start >= 2
        assert not children(server.process.pid)
        pool.submit(extract, server, "a.pdf", ENDLESS_PDF)
        (tool,) = wait_until(lambda: converters_of(server))
        server.process.kill()
        server.process.wait()
        wait_until(lambda: has_ended(tool))


def test_a_folder_of_documents(server, tmp_path):
    def submit(*flags, **options):
        return run(
            "submit", "--url", server.url, "--temperature", 0, *flags, cwd=tmp_path, **options
        )

    files = {
        "-v.pdf": pdf_of(drawn("first ABC.")),
        "b.docx": docx_of(paragraph("then .STU!")),
        "c.html": b"<p>last !#<i>$</i>%;",
        "logo.png": b"\x89PNG" + bytes(9),
        "~$b.docx": bytes(162),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    result = submit("-f", ".", "--max-tokens", 3, "A")
    assert result.stdout == "BC.\n"
    assert result.stderr.count("skipped") == 2
    assert submit("--file=-v.pdf", "--max-tokens", 2, "A").stdout == "BC\n"
    assert submit("--max-tokens", 2, "S", stdin=files["b.docx"]).stdout == "TU\n"
    assert submit("-f", "c.html", "#").stdout == "$%\n"
    assert submit("-f", "c.html", "--keep-html", "--max-tokens", 1, "#").stdout == "<\n"
    for name in ("scan.pdf", "old.doc", "notes.txt"):
        (tmp_path / name).write_bytes(REFUSALS[name][0])
        error = only_error(submit("-f", ".", "A"))
        assert name in error
        assert "--exclude" in error
        assert submit("-f", ".", "--exclude", name, "--max-tokens", 2, "A").stdout == "BC\n"
        (tmp_path / name).unlink()
    assert "poppler-utils" in only_error(submit("--file=-v.pdf", "A", env={"PATH": "/none"}))


def test_a_folder_that_is_too_large_lists_its_largest_files(probe_model, tmp_path):
    for name, size in {"a": 10, "b": 3000, "c": 900}.items():
        (tmp_path / name).write_text("x" * size)
    with Server(probe_model, "--max-context", 1000) as small:
        starts = [
            ["submit", "--url", small.url],
            ["run", "--model", probe_model, "--max-context", 1000],
        ]
        for start in starts:
            error = only_error(run(*start, "-f", ".", "Why?", cwd=tmp_path))
            assert "b (3005 tokens), c (905 tokens), a (15 tokens)" in error
