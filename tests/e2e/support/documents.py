"""Documents for the tests: made by real programs from data/documents, or built here to be odd."""

import base64
import io
import re
import subprocess
import zipfile
import zlib
from pathlib import Path

SOURCES = Path(__file__).parents[1] / "data/documents"

# What every form of the contract says, in this order.
SENTENCES = [
    "Parties",
    "The official office files the first affidavit with Zoë Müller, who signs for the café in",
    "Kraków. The seller delivers the goods to the harbour before the winter comes.",
    "买方应在三十日内付款。",
    "The left column ends here.",
    "The right column starts here. The buyer pays each invoice within thirty days of the delivery,",
    "The first page ends here.",
    "The second page names the signer, Ingrid Halvorsen.",
]
ROWS = [
    ["Item", "Origin", "Price"],
    ["Walnuts", "Grenoble", "1,250"],
    ["Saffron", "La Mancha", "980"],
]


def check_contract(text, is_pdf):
    assert re.search(".*".join(map(re.escape, SENTENCES)), " ".join(text.split())), text
    rows = ["\t".join(row) if is_pdf else f"| {' | '.join(row)} |" for row in ROWS]
    assert "\n" + "\n".join(rows) + "\n" in text
    assert "font" not in text
    assert "script" not in text
    if is_pdf:
        assert re.search(r"\[page 1\]\n.*first page ends.*\[page 2\]\n.*Ingrid", text, re.DOTALL)


def make_with_office_and_tex(folder):
    """Makes the three files that data/documents holds beside their sources."""
    (folder / "libreoffice.fodt").write_bytes((SOURCES / "contract.fodt").read_bytes())
    office = ["soffice", f"-env:UserInstallation={(folder / 'profile').as_uri()}", "--headless"]
    for command in (
        [*office, "--convert-to", "docx", "libreoffice.fodt"],
        [*office, "--convert-to", "pdf", "libreoffice.fodt"],
        ["xelatex", "-interaction=batchmode", "-jobname=latex", SOURCES / "contract.tex"],
    ):
        subprocess.run(command, cwd=folder, check=True, capture_output=True)


def printed(browser, html):
    page = browser.new_page()
    page.set_content(html)
    content = page.pdf(prefer_css_page_size=True)
    page.close()
    return content


def pdf_of(*pages, forms=()):
    """Each page is a content stream. /F is Helvetica, /I a picture, and /X0... are `forms`."""
    first_page = 5 + len(forms)
    named = " ".join(f"/X{i} {5 + i} 0 R" for i in range(len(forms)))
    resources = f"/Resources << /Font << /F 3 0 R >> /XObject << /I 4 0 R {named} >> >>"

    def stream(head, content):
        packed = zlib.compress(content.encode("latin-1")).decode("latin-1")
        return (
            f"<< {head} /Filter /FlateDecode /Length {len(packed)} >>\nstream\n{packed}\nendstream"
        )

    kids = " ".join(f"{first_page + 2 * i} 0 R" for i in range(len(pages)))
    picture = "/Subtype /Image /Width 600 /Height 800 /ColorSpace /DeviceGray /BitsPerComponent 1"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Count {len(pages)} /Kids [{kids}] /MediaBox [0 0 600 800] >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
        stream(picture, "U" * 60_000),
        *(stream(f"/Subtype /Form /BBox [0 0 600 800] {resources}", form) for form in forms),
    ]
    for content in pages:
        objects.append(
            f"<< /Type /Page /Parent 2 0 R {resources} /Contents {len(objects) + 2} 0 R >>"
        )
        objects.append(stream("", content))
    body, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    size = len(objects) + 1
    trailer = f"trailer << /Size {size} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF\n"
    return f"{body}xref\n0 {size}\n{table}{trailer}".encode("latin-1")


def drawn(text, x=50, y=700, size=10):
    return f"BT /F {size} Tf {x} {y} Td ({text}) Tj ET\n"


def turned(text, x, y, upwards=1):
    return f"BT /F 10 Tf 0 {upwards} {-upwards} 0 {x} {y} Tm ({text}) Tj ET\n"


SCAN = "q 600 0 0 800 0 0 cm /I Do Q\n"
# Each form draws the next one ten times, so poppler has 10^20 to draw.
ENDLESS_PDF = pdf_of("/X0 Do", forms=[*(f"/X{i + 1} Do " * 10 for i in range(20)), "q Q"])

SIGNER_QUESTION = "What is the name of the harbour master who signed the agreement?"
SIGNER = "Ingrid Halvorsen"


def forty_pages():
    """A PDF in which only page 27 answers SIGNER_QUESTION."""
    goods = ["walnuts", "saffron", "timber", "wool", "copper", "barley", "salt"]

    def page(number):
        lines = [
            f"Schedule {number}",
            f"The seller delivers {number * 13} crates of {goods[number % 7]} in week {number}.",
            f"The buyer inspects the {goods[number % 7]} within {number % 9 + 2} days of arrival.",
            f"Crates that are damaged go back to warehouse {number % 5 + 1} at the seller's cost.",
        ]
        if number == 27:
            lines.append(f"The harbour master who signed the agreement is {SIGNER}.")
        return "".join(drawn(line, y=700 - 14 * i) for i, line in enumerate(lines))

    return pdf_of(*map(page, range(1, 41)))


WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def docx_of(body, padding_mib=0, **parts):
    """`body` and `parts`, such as numbering, are XML in Word's namespace with no prefix."""

    def relations(targets):
        entries = (
            f'<Relationship Type="{RELATIONS}/{k}" Target="{v}"/>' for k, v in targets.items()
        )
        return f"<Relationships>{''.join(entries)}</Relationships>"

    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("_rels/.rels", relations({"officeDocument": "/word/document.xml"}))
        archive.writestr("word/_rels/document.xml.rels", relations({k: f"{k}.xml" for k in parts}))
        for kind, content in parts.items():
            archive.writestr(f"word/{kind}.xml", f'<{kind} xmlns="{WORD}">{content}</{kind}>')
        with archive.open("word/document.xml", "w") as part:
            part.write(f'<document xmlns="{WORD}"><body>{body}</body></document>'.encode())
            for _ in range(padding_mib):
                part.write(b" " * 2**20)
    return file.getvalue()


def paragraph(text, properties=""):
    return f"<p><pPr>{properties}</pPr><r><t>{text}</t></r></p>"


def encoded(content):
    return base64.b64encode(content).decode()


def chat_file(name, content, media_type="application/pdf"):
    data = f"data:{media_type};base64,{encoded(content)}"
    return {"type": "file", "file": {"filename": name, "file_data": data}}
