"""The pages in headless Chromium."""

from urllib.parse import quote

import pytest

from tests.support.page_data import CASE, HOSTILE, HOSTILE_RUN, PR_HEAD, PRIVATE, PUBLIC
from tests.support.pages import serving

OURS = f"/r/{PUBLIC}"
PAGES = [
    "/",
    "/login",
    "/queue",
    OURS,
    f"{OURS}/commits/{PR_HEAD}",
    f"{OURS}/cards/RTX 2080 Ti",
    f"{OURS}/pulls/27",
    f"{OURS}/benchmarks/pp4096",
    f"{OURS}/jobs/3",
    f"{OURS}/runs/compared",
    f"{OURS}/runs/{quote(HOSTILE_RUN, safe='')}/failures/0",
    "/nowhere",
]
MIN_CONTRAST = 4.5  # WCAG 2, level AA

# The contrast of each text with what lies behind it, and how light the page is.
MEASURE = """() => {
    const parts = colour => colour.match(/[\\d.]+/g).map(Number);
    const light = colour => parts(colour).slice(0, 3).map(part => part / 255)
        .map(part => part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4)
        .reduce((sum, part, n) => sum + part * [0.2126, 0.7152, 0.0722][n], 0.05);
    const behind = element => {
        const colour = getComputedStyle(element).backgroundColor;
        return parts(colour)[3] === 0 ? behind(element.parentElement) : light(colour);
    };
    const texts = [...document.body.querySelectorAll(":not(title)")]
        .filter(element => [...element.childNodes].some(node => node.nodeType === 3 && node.data.trim()));
    const contrasts = texts.map(element => {
        const style = getComputedStyle(element);
        const ratio = light(element instanceof SVGElement ? style.fill : style.color) / behind(element);
        return [Math.max(ratio, 1 / ratio), element.textContent];
    });
    return [behind(document.body), contrasts];
}"""


@pytest.fixture(scope="module")
def origin(world):
    with serving(world.app) as url:
        yield url


@pytest.fixture(scope="module")
def tab(browser, origin):
    """Shared, since a new one costs a process."""
    with browser.new_context(base_url=origin) as context:
        yield context.new_page()


@pytest.mark.slow
def test_every_page_is_readable_and_keeps_to_its_origin(tab, origin):
    requests, complaints = [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: complaints.append((tab.url, message.text)))
    tab.on("pageerror", complaints.append)
    tab.set_viewport_size({"width": 360, "height": 700})

    for path in PAGES:
        assert tab.goto(path).status == (404 if path == "/nowhere" else 200)
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360, path
        assert tab.locator("img, script").count() == 0, path
        for scheme in ("light", "dark"):
            tab.emulate_media(color_scheme=scheme)
            paper, contrasts = tab.evaluate(MEASURE)
            assert (paper > 0.5) == (scheme == "light"), path
            assert min(contrasts)[0] >= MIN_CONTRAST, (path, scheme, min(contrasts))

    assert len(requests) == len(PAGES) and all(url.startswith(f"{origin}/") for url in requests)
    assert [one for one in complaints if "status of 404" not in str(one)] == []


@pytest.mark.slow
def test_the_policy_stops_markup_that_got_through(tab):
    tab.goto("/")

    ran, width = tab.evaluate(
        """() => {
            const script = Object.assign(document.createElement("script"), {text: "window.ran = true"});
            document.body.append(script);
            document.body.insertAdjacentHTML("beforeend", '<p id="added" style="width: 7px">');
            return [window.ran === true, document.getElementById("added").offsetWidth];
        }"""
    )

    assert not ran and width != 7


@pytest.mark.slow
def test_a_reader_clicks_from_the_front_page_to_a_failing_case(tab):
    tab.goto("/")
    for text in (PUBLIC, HOSTILE):
        tab.get_by_role("link", name=text, exact=True).first.click()
    assert tab.inner_text("h1") == HOSTILE
    for text in (PUBLIC, "#27", "to_f16"):
        tab.get_by_role("link", name=text, exact=True).first.click()

    with tab.expect_download() as saving:
        tab.get_by_role("link", name="Download the case").click()

    assert "rounded toward zero" in tab.inner_text("main")
    assert (saving.value.suggested_filename, saving.value.path().read_bytes()) == (CASE, b"public case")


@pytest.mark.slow
def test_logging_in_leads_back_to_the_private_page_until_logging_out(tab, world):
    private = f"/r/{PRIVATE}/runs/private"
    assert tab.goto(private).status == 404
    tab.get_by_role("link", name="Log in").click()

    for token, heading in (("gate_wrong", "Log in"), (world.tokens["reader"], "Run private")):
        tab.get_by_label("Token").fill(token)
        with tab.expect_navigation():
            tab.get_by_role("button", name="Log in").click()
        assert tab.inner_text("h1") == heading
    assert tab.evaluate("document.cookie") == ""
    with tab.expect_navigation():
        tab.get_by_role("button", name="Log out ada").click()

    assert tab.goto(private).status == 404
