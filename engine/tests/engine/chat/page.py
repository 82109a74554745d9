"""Drives the page in Chromium. page.rs starts the two servers, and runs this.

page.py LOCKED_ADDRESS SLOW_ADDRESS SCREENSHOT_FOLDER
"""

import re
import shutil
import sys
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, expect, sync_playwright

KEY = "sésame"
DESKTOP: dict[str, Any] = {"viewport": {"width": 1280, "height": 860}}
PHONE: dict[str, Any] = {"viewport": {"width": 375, "height": 740}, "is_mobile": True, "has_touch": True}


class Tab:
    """A page that notes its errors, its breaches of the security policy and its requests to other servers."""

    def __init__(self, browser: Browser, address: str, screenshots: Path, **options: Any) -> None:
        self.page: Page = browser.new_context(**options).new_page()
        self.faults: list[str] = []
        self.screenshots = screenshots
        root = f"http://{address}/"
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))
        self.page.on("console", lambda line: None if "Failed to load" in line.text else self.faults.append(line.text))
        own = (root, "data:")
        self.page.on("request", lambda sent: None if sent.url.startswith(own) else self.faults.append(sent.url))
        self.page.goto(root)

    def press(self, name: str) -> None:
        self.page.get_by_role("button", name=name, exact=True).click()

    def unlock(self, key: str) -> None:
        self.page.get_by_label("API key").fill(key)
        self.press("Unlock")

    def send(self, text: str) -> None:
        self.page.get_by_label("Message", exact=True).fill(text)
        self.press("Send")

    def shoot(self, name: str) -> None:
        assert self.page.viewport_size, name
        assert self.page.evaluate("document.documentElement.scrollWidth") == self.page.viewport_size["width"], name
        self.page.screenshot(path=self.screenshots / f"{name}.png")

    def close(self) -> None:
        assert self.page.evaluate("window.attacked") is None
        assert not self.faults, self.faults
        self.page.context.close()


def a_reply_is_formatted_and_its_html_stays_text(tab: Tab) -> None:
    page = tab.page
    tab.unlock("wrong")
    expect(page.get_by_text("That key is wrong.")).to_be_visible()
    tab.shoot("key")
    tab.unlock(KEY)
    expect(page.locator("#state")).to_have_text("Ready")
    tab.shoot("welcome")

    page.get_by_label("Message", exact=True).fill("List the <b>layers</b>")
    page.keyboard.press("Enter")
    expect(page.locator(".notes")).to_contain_text(re.compile(r"Wrote 9 tokens at [\d.,]+ tok/s.*Read \d+ tokens at"))
    expect(page.locator(".question")).to_have_text("List the <b>layers</b>")
    expect(page.locator("blockquote")).to_contain_text("<script>window.attacked = 3</script> <img src=x")
    expect(page.locator("pre")).to_have_text("<script>window.attacked = 2</script>")
    expect(page.locator("#turns :is(script, img, b)")).to_have_count(0)
    expect(page.locator("#turns a")).to_have_text(["the survey", "pixel"])
    expect(page.locator("#turns :is(strong, em)")).to_have_text(["bold", "softly"])
    expect(page.locator("ol ul li")).to_have_text(["coarse", "fine"])
    expect(page.locator("td")).to_have_text(["Sandstone", "12 m", "Shale", "40 m"])

    thought = page.get_by_text("The user wants a list. <script>")
    expect(thought).to_be_hidden()
    page.get_by_text("Reasoning", exact=True).click()
    expect(thought).to_be_visible()
    tab.shoot("light")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(25, 23, 21)")
    tab.shoot("dark")


def a_conversation_goes_on_after_a_reload_and_an_error(tab: Tab) -> None:
    page = tab.page
    page.get_by_label("System message").fill("Be brief.")
    page.get_by_label("Thinking").select_option("low")
    page.reload()
    tab.send("x " * 9000)
    expect(page.locator("article .error").last).to_contain_text("context")
    with page.expect_request("**/chat/completions") as sent:
        tab.send("More")
    fields: Any = sent.value.post_data_json
    assert [message["role"] for message in fields["messages"]] == ["system", "user", "assistant", "user"]
    assert fields["reasoning_effort"] == "low"
    tab.press("Retry")
    expect(page.locator(".notes").last).to_contain_text("cached")
    expect(page.locator("#status")).to_contain_text(re.compile(r"Hit rate[1-9]\d?%"))
    tab.press("Edit")
    expect(page.get_by_label("Message", exact=True)).to_have_value("More")
    expect(page.locator("article")).to_have_count(2)
    tab.press("New chat")
    expect(page.get_by_text("Ask the model")).to_be_visible()


def a_phone_shows_the_chat_or_the_status(tab: Tab) -> None:
    tab.unlock(KEY)
    tab.send("List the layers")
    expect(tab.page.locator(".notes")).to_contain_text("Wrote")
    expect(tab.page.get_by_text("Queued")).to_be_hidden()
    tab.shoot("phone")
    tab.press("Status")
    expect(tab.page.get_by_text("Queued")).to_be_visible()
    tab.shoot("phone-status")


def progress_is_live_and_a_reply_can_be_stopped(tab: Tab) -> None:
    page = tab.page
    tab.send("A long document. " * 4000)
    expect(page.locator(".notes")).to_contain_text(re.compile(r"Reading: [1-9][\d,]* of"))
    expect(page.locator("#status")).to_contain_text(re.compile(r"Running1 of 1.*Reading[1-9]"))
    tab.shoot("progress")
    tab.press("New chat")
    tab.send("Go")
    expect(page.locator(".content")).to_contain_text("on and on")
    expect(page.locator("#status")).to_contain_text("Writing")
    tab.press("Stop")
    expect(page.locator(".notes")).to_have_text("Stopped")
    expect(page.locator("#state")).to_have_text("Ready")


def images_are_attached_removed_and_sent(tab: Tab) -> None:
    page, pictures = tab.page, Path(__file__).parents[2] / "fixtures/oracle/images"
    with page.expect_file_chooser() as chooser:
        tab.press("Image")
    chooser.value.set_files([pictures / "wide.png", pictures / "turned.jpg", pictures / "large.png", Path(__file__)])
    expect(page.get_by_role("alert")).to_have_text("page.py is no image that this browser can read.")
    page.get_by_role("button", name="Remove image").first.click()
    expect(page.locator("#attached img")).to_have_count(2)
    tab.shoot("attached")
    with page.expect_request("**/chat/completions") as sent:
        tab.send("What are these?")
    parts = (sent.value.post_data_json or {})["messages"][0]["content"]
    assert [part["type"] for part in parts] == ["image_url", "image_url", "text"]
    expect(page.locator(".notes")).to_contain_text("Wrote")
    page.reload()
    expect(page.locator("#turns img")).to_have_count(2)
    expect(page.locator("#attached img")).to_have_count(0)
    tab.shoot("images")
    tab.press("Edit")
    expect(page.locator("#attached img")).to_have_count(2)


def main() -> None:
    locked, slow, seeing, screenshots = sys.argv[1], sys.argv[2], sys.argv[3], Path(sys.argv[4])
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for address, options, checks in [
            (
                locked,
                DESKTOP,
                [a_reply_is_formatted_and_its_html_stays_text, a_conversation_goes_on_after_a_reload_and_an_error],
            ),
            (locked, PHONE, [a_phone_shows_the_chat_or_the_status]),
            (slow, DESKTOP, [progress_is_live_and_a_reply_can_be_stopped]),
            (seeing, DESKTOP, [images_are_attached_removed_and_sent]),
        ]:
            tab = Tab(browser, address, screenshots, **options)
            for check in checks:
                check(tab)
            tab.close()


if __name__ == "__main__":
    main()
