"""The status page in headless Chromium, worked as a person would: by labels and roles."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)

DROP = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"])


class StatusPage(contextlib.AbstractContextManager):
    """Leaving the block expects that nothing was thrown, blocked or fetched from elsewhere."""

    def __init__(self, browser, url, width=1280, height=800, **settings):
        self.faults = []
        self.page = page = browser.new_page(viewport={"width": width, "height": height}, **settings)
        page.on("pageerror", self.faults.append)
        page.on("dialog", lambda dialog: (self.faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.url.startswith(url) or self.faults.append(sent.url))
        page.on("console", lambda m: "Security Policy" in m.text and self.faults.append(m.text))
        page.goto(url)
        self.connection = page.locator("#connection")
        self.documents = page.get_by_role("list", name="Documents").get_by_role("listitem")
        self.answers = page.locator("#turns .answer")
        self.jobs = page.locator("#jobs > li")

    def __exit__(self, error_type, *_):
        self.page.close()
        assert error_type or not self.faults

    def choose(self, name, content):
        with self.page.expect_file_chooser() as chooser:
            self.page.get_by_role("button", name="Choose files").press("Enter")
        chooser.value.set_files({"name": name, "mimeType": "text/plain", "buffer": content})

    def drop(self, name, content):
        self.page.evaluate(DROP, [name, list(content)])

    def set_options(self, **fields):
        self.page.get_by_text("Options").click()
        for label, value in fields.items():
            if label == "mode":
                self.page.get_by_role("combobox", name="Mode").select_option(value)
            else:
                self.page.get_by_label(label.replace("_", " ")).fill(str(value))
        self.page.get_by_text("Options").click()

    def ask(self, question):
        """Returns the answer's element at once."""
        answer = self.answers.nth(self.answers.count())
        self.page.get_by_label("Question").fill(question)
        self.page.get_by_label("Question").press("Enter")
        return answer

    def is_within_its_width(self):
        return self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def finished_text(answer):
    expect(answer.get_by_role("status")).to_contain_text("Wrote")
    return answer.locator(".output").text_content()
