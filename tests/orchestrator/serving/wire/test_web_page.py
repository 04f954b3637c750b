import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support import KEY, MARKUP, encoded, glyphs, program, shapes

pytestmark = pytest.mark.ray

DROP = """files => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""  # noqa: E501


@pytest.fixture
def page(url):
    """Signed in. It must ask nothing of any other site, and raise no error."""
    asked, errors = [], []
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=program("chromium")) as browser,
    ):
        page = browser.new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        expect(page.locator("#tasks details")).to_have_count(4)
        yield page
    assert all(address.removeprefix("blob:").startswith(url) for address in asked)
    assert not errors


def test_dropped_images_are_answered_and_names_stay_text(page):
    files = {
        "triangle.png": encoded(shapes(1)[0][0]),
        "<i>w</i>.png": encoded(glyphs("W", 1)[0][0]),
        "red.png": encoded(Image.new("RGB", (48, 48), "red")),
        "notes.txt": b"no image",
    }
    page.evaluate(DROP, [[name, list(content)] for name, content in files.items()])
    triangle, letter, red, notes = (page.locator(".answer").nth(n) for n in range(4))
    expect(triangle.get_by_role("heading")).to_have_text("triangle")
    expect(triangle.locator(".gate").first).to_have_text("shapes100.0%")
    expect(triangle).to_contain_text("% sure of task and label.")
    expect(letter.get_by_role("heading")).to_have_text("<b>Wé</b>")
    expect(letter).to_contain_text(f"Task {MARKUP}")
    expect(letter).to_contain_text("<i>w</i>.png")
    expect(red.get_by_role("heading")).to_have_text("Unknown")
    expect(notes).to_contain_text("not an image")

    page.get_by_role("searchbox").fill("ké")
    expect(page.locator("#tasks summary b")).to_have_text([MARKUP])
    page.locator("#tasks summary").click()
    expect(page.locator(".classes span")).to_have_text(["<b>Ké</b>", "<b>Wé</b>"])


def test_the_api_page_shows_the_openapi_description(page):
    page.get_by_role("link", name="API").click()
    expect(page.locator("#routes article").first).to_contain_text("POST /predict")
    expect(page.locator("#routes article").first).to_contain_text("Route among these tasks")
    expect(page.locator("#schemas")).to_contain_text("the version of the store that answered.")
