"""The page in Chromium, over data that each test sets. The browser's clock is the test's."""

import re
from datetime import UTC, datetime
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from tests.support.browser import chromium, served, tab
from vgpud.core.units import GIB
from vgpud.errors import PeerError
from vgpud.formats.history import MissingV1, UsageReportV1, UsageRowV1
from vgpud.formats.overview import (
    CardOverviewV1,
    NodeOverviewV1,
    OccupantV1,
    OverviewV1,
    PendingV1,
    SeriesV1,
    TenantDetailV1,
    restricted,
)
from vgpud.web import latest

pytestmark = pytest.mark.slow

ADA = OccupantV1("a/train", 8 * GIB, 50, 100, 2 * GIB, 25.0, namespace="a", state="running")
BOB = OccupantV1("b/serve", 4 * GIB, 10, 100, 4 * GIB, 30.0, namespace="b", state="running")
SLEEPER = OccupantV1("b/nap", 4 * GIB, 0, 100, 0, 0.0, "b", state="asleep", may_sleep=True)
WAITER = PendingV1("b", "large", "no card has 12 GiB free", memory_bytes=12 * GIB)


def card(*tenants, **fields):
    memory = 16 * GIB - sum(tenant.memory_bytes for tenant in tenants)
    cores = 100 - sum(tenant.cores for tenant in tenants)
    return replace(CardOverviewV1("", "H100", 16 * GIB, memory, 100, cores, tenants), **fields)


def node(*cards, name="n1", **fields):
    numbered = (replace(one, uuid=f"GPU-{n}", index=n) for n, one in enumerate(cards))
    return NodeOverviewV1(name, tuple(numbered), **fields)


def row(key, hours, cost):
    figures = {"gpu_hours": hours, "cost": cost, "reserved_cost": cost, "keys": (key,)}
    return UsageRowV1(key, hours * 3600, 0, 0, GIB, 0, **figures)


class Source:
    def __init__(self):
        self.cluster = OverviewV1((node(card(ADA, BOB, SLEEPER), card()),), (WAITER,))
        series = SeriesV1([100.0, 105.0, 110.0], [10.0, 20.0, 25.0], [50.0] * 3, [GIB] * 3)
        self.detail = TenantDetailV1(["To give it more:\n  vgpud set --cores 60"], series)
        self.report = UsageReportV1([row("a", 2, 5.0), row("b", 1, 2.5)])
        self.failure = None
        self.requests = []

    async def overview(self):
        if self.failure:
            raise self.failure
        return self.cluster

    async def tenant(self, node, name):
        return self.detail

    async def usage(self, request):
        self.requests.append(request)
        return self.report


@pytest.fixture(scope="module")
def browser(needs):
    with chromium(needs) as started:
        yield started


@pytest.fixture
def source(monkeypatch):
    monkeypatch.setattr(latest, "MAX_AGE_SECONDS", -1)
    return Source()


@pytest.fixture
def address(source, stack):
    return stack.enter_context(served(source))


@pytest.fixture
def visit(browser, address, stack):
    def open_tab(**options):
        page = stack.enter_context(tab(browser, address, **options))
        expect(page.locator("h1")).to_be_visible()
        return page

    return open_tab


def refresh(page):
    """Lets the page's own timer fire. It must have drawn its last answer by now."""
    page.clock.fast_forward(5000)


def test_it_says_whether_a_gpu_is_free_and_who_has_the_rest(source, visit):
    page = visit()
    expect(page.locator("h1")).to_have_text("1 of 2 GPUs is free")
    facts = ["n1 GPU 1", "a (0.5 GPUs), b (0.25 GPUs)", "1 job or pod"]
    expect(page.locator(".summary dd")).to_have_text(facts)
    expect(page.get_by_role("region", name="Waiting")).to_contain_text("no card has 12 GiB free")
    expect(page.get_by_role("region", name="Asleep")).to_contain_text("b/nap")
    widths = """bar => [...bar.children].map((part) => Math.round(100 * part.offsetWidth /
        bar.offsetWidth))"""
    # The sleeper's quarter of the memory is kept for it. Bob has borrowed time.
    assert page.locator(".bar").nth(0).evaluate(widths) == [50, 25, 25]
    assert page.locator(".bar").nth(1).evaluate(widths) == [50, 30]

    source.cluster = restricted(source.cluster, lambda namespace: namespace == "a")
    refresh(page)
    expect(page.locator(".card").first).to_contain_text(re.compile(r"2 other tenants\s*4 of 8 GiB"))
    assert "b/" not in page.content()


def test_a_card_that_cannot_be_had_is_never_called_free(source, visit):
    foreign = card(memory_foreign_bytes=8 * GIB, memory_free_bytes=8 * GIB)
    all_time = card(replace(BOB, cores=100))
    stale = node(card(), name="n2", stale_seconds=200)
    source.cluster = OverviewV1((node(card(problem="Xid 79"), foreign, all_time), stale))
    page = visit()
    expect(page.locator("h1")).to_have_text("No GPU is free")
    expect(page.locator(".badge")).to_have_text(["Unavailable", "Has room", "Full", "Stale"])
    expect(page.locator(".summary")).to_contain_text("n2 (3 min old)")


def test_it_says_when_its_figures_are_stale_and_recovers(source, visit):
    page = visit()
    alert = page.get_by_role("alert")
    source.failure = PeerError("the collector is down")
    refresh(page)
    expect(alert).to_contain_text(re.compile("stale.*because the collector is down"))
    expect(page.locator(".card")).to_have_count(2)
    source.failure = None
    refresh(page)
    expect(alert).to_be_empty()

    unanswered = []
    page.route("**/overview.json", lambda route: unanswered.append(route))
    page.clock.fast_forward(20_000)
    expect(alert).to_contain_text("These figures are stale")


def test_the_keyboard_reaches_a_tenant_and_keeps_its_place_through_updates(source, visit):
    page = visit()
    for _ in range(4):  # the two views, the number that wait, and the search
        page.keyboard.press("Tab")
    page.keyboard.type("h10")
    source.cluster = OverviewV1((node(card(ADA, BOB), card(), card()),), notes=("A note.",))
    refresh(page)
    expect(page.locator(".card")).to_have_count(3)
    page.keyboard.type("0")
    expect(page.get_by_role("searchbox")).to_have_value("h100")

    for _ in range(2):
        page.keyboard.press("Tab")
    link = page.get_by_role("link", name="a/train")
    expect(link).to_be_focused()
    source.cluster = OverviewV1((node(card(), name="n0"), node(card(BOB, ADA))))
    refresh(page)
    expect(page.locator(".card")).to_have_count(2)
    expect(link).to_be_focused()

    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("a/train")
    paragraph = ["To give it more:", "vgpud set --cores 60"]
    expect(page.locator(".explanation > *")).to_have_text(paragraph)
    expect(page.locator("canvas")).to_have_count(2)
    page.locator("#time .u-over").hover(position={"x": 5, "y": 5})
    expect(page.locator("#time .u-legend")).to_contain_text(re.compile("Used10%Reserved50%"))
    source.cluster = OverviewV1((node(card()),))
    refresh(page)
    expect(page.locator("main")).to_contain_text("No tenant that you may see has this name now")


def test_the_bill_has_totals_warnings_and_a_csv(source, visit):
    page = visit()
    page.clock.set_system_time(datetime(2026, 1, 15, tzinfo=UTC))
    page.get_by_role("link", name="Bill").click()
    total = page.locator("tbody tr").last.locator("td")
    expect(total).to_have_text(["TOTAL", "3.00", "0.00", "0.00", "1 GiB", "7.50", "7.50"])

    gap = MissingV1("n9", None, None, "it has not reported")
    source.report = UsageReportV1([row("=1+1", 2, 5.0), row("b", 1, None)], missing=(gap,))
    page.get_by_label("Period").select_option("December 2025")
    page.get_by_label("Then by").select_option("model")
    expect(total.last).to_have_text("no price")
    expect(page.locator(".note")).to_contain_text("node n9 may be missing")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    assert Path(download.value.path()).read_text().splitlines()[1].startswith("'=1+1,7200,")
    asked = source.requests[-1]
    months = [datetime(*month, 1, tzinfo=UTC).timestamp() for month in ((2025, 12), (2026, 1))]
    assert (asked.by, [asked.since, asked.until]) == ("tenant,model", months)


def test_the_bill_shows_no_figure_for_the_withheld_peak_of_other_namespaces(source, visit):
    others = replace(row("(other namespaces)", 1, 2.5), memory_peak_bytes=0)
    source.report = UsageReportV1([row("own", 2, 5.0)], others=others)
    page = visit()
    page.get_by_role("link", name="Bill").click()
    expect(page.locator("tbody td:nth-child(5)")).to_have_text(["1 GiB", "\N{EN DASH}", "1 GiB"])


def test_names_stay_text_and_fit_on_a_phone(source, visit):
    markup = "<b id=x>&amp;\"'#?%/" + "w" * 120
    text, shown = markup + "\u202e", markup + r"\u{202e}"
    tenant = replace(SLEEPER, name=text, namespace=text, user=text, pod=text)
    cards = card(tenant, ADA, name=text, problem=text)
    waiter = PendingV1(text, text, text)
    source.cluster = OverviewV1((node(cards, name=text, problem=text),), (waiter,), notes=(text,))
    source.detail = replace(source.detail, explanation=[text], labels={text: text})
    source.report = UsageReportV1([row(text, 1, 1.0)])
    page = visit(viewport={"width": 360, "height": 700})

    def check(selector):
        expect(page.locator(selector).first).to_contain_text(shown)
        assert page.locator("b").count() == 0
        assert "\u202e" not in page.locator("body").inner_text()
        too_wide = "all => all.filter((one) => one.scrollWidth > one.clientWidth).length"
        assert page.locator("html, .card, .table").evaluate_all(too_wide) == 0

    check(".card a")
    page.locator(".card a").first.click()
    expect(page.locator("canvas")).to_have_count(2)
    check(".explanation")
    page.get_by_role("link", name="Bill").click()
    check(".bill td")


def test_text_has_enough_contrast_in_light_and_dark(visit):
    def luminance(colour):
        parts = [int(part) / 255 for part in re.findall(r"\d+", colour)]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    page = visit()
    colours = "all => all.map((one) => getComputedStyle(one).color)"
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        paper = luminance(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert (paper > 0.5) == (scheme == "light")
        for ink in map(luminance, page.locator("h1, h3, dt, a, small").evaluate_all(colours)):
            assert (max(ink, paper) + 0.05) / (min(ink, paper) + 0.05) >= 4.5  # WCAG's level AA


def test_a_large_cluster_is_drawn_in_pages_and_can_be_searched(source, visit):
    crowd = [replace(ADA, name=f"a/{n}", memory_bytes=GIB, cores=1) for n in range(15)]
    nodes = [node(card(BOB), name=f"n{number}") for number in range(99)]
    source.cluster = OverviewV1((*nodes, node(card(*crowd), name="last")))
    page = visit()
    expect(page.locator(".card")).to_have_count(48)
    page.get_by_role("button", name="Show more (52 not shown)").click()
    expect(page.locator(".card")).to_have_count(96)
    page.get_by_role("searchbox").fill("A/14")
    expect(page.locator(".card a").first).to_have_text("a/14")
    expect(page.locator(".card h3")).to_contain_text(["last GPU 0"])


def test_the_page_needs_its_secret_and_a_loopback_name(address):
    def status(url, **headers):
        try:
            response = urlopen(Request(url, headers=headers))
        except HTTPError as refusal:
            response = refusal
        with response:
            assert secret not in response.read().decode()
            return response.status

    base, secret, _ = address.rsplit("/", 2)
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+", base)
    for path in ("", "overview.json", "usage.csv"):
        assert status(address + path) == 200
        assert status(address + path, Host="example.org") == 403
        for wrong in ("", "/" + secret[:-1], "/" + "0" * 32, "/%C3%A9"):
            assert status(f"{base}{wrong}/{path}") == 404
