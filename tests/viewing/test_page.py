"""The page, driven in headless Chromium."""

import shlex
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from browser import CHROMIUM, chromium, viewing
from episodes import contents, encode, everything, frame, make_episodes, read_off, run
from writers import save_table, write_lerobot

from rl_prep import Critic, Goals, Pairs, Windows, build, derive, fetch, merge, push, shard

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="the page of `rl-prep view` needs chromium on the PATH")

MARKUP = "<img src=x onerror=alert(1)> & </script>"
PIXELS = """(source) => {
    const [width, height] = [source.naturalWidth ?? source.width, source.naturalHeight ?? source.height];
    const pen = new OffscreenCanvas(width, height).getContext("2d");
    pen.drawImage(source, 0, 0);
    return [height, width, [...pen.getImageData(0, 0, width, height).data]];
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as own:
        yield own


@pytest.fixture
def opened(browser, tmp_path, monkeypatch):
    """Opens a view of a folder. The page must raise nothing, and ask only its own server."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))

    @contextmanager
    def open_page(path, view=""):
        with viewing(path) as (url, _), browser.new_context(viewport={"width": 1000, "height": 800}) as context:
            page, faults = context.new_page(), []
            page.set_default_timeout(90_000)
            page.on("pageerror", faults.append)
            page.on("dialog", faults.append)
            page.on("request", lambda own: own.url.startswith((url, "data:")) or faults.append(own.url))
            page.goto(f"{url}#/{view}")
            yield page
            assert not faults and page.locator("#problem").is_hidden(), page.locator("#problem").text_content()
            assert page.evaluate("document.documentElement.scrollWidth") <= 1000

    return open_page


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=90_000)
    return expect(locator)


def pixels(locator):
    """[C, H, W]."""
    height, width, values = locator.evaluate(PIXELS)
    return np.uint8(values).reshape(height, width, 4)[..., :3].transpose(2, 0, 1)


def at_step(page, step):
    page.wait_for_selector(f'main[data-step="{step}"][data-exact="true"]')


def plotted(page, column):
    return page.locator(f'[data-column="{column}"] output')


def listed(page):
    return page.locator("tbody td:nth-child(2)")


def test_a_frame_and_the_action_that_followed_it_are_the_stores(opened, doom):
    """Doom keeps the action that led into a frame."""
    batch = everything(doom, Windows(0, actions="from", keep=["health"]), episodes=1)
    actions, last = batch["actions"][:, 0].tolist(), len(batch["actions"]) - 1
    step = next(step for step in range(3, last) if actions[step] != actions[step - 1])
    with opened(doom, f"episode/1?step={step - 1}&plot=health") as page:
        at_step(page, step - 1)
        page.keyboard.press("ArrowRight")
        at_step(page, step)
        assert np.array_equal(pixels(page.locator(".screen canvas")), batch["pixel_values"][step, 0])
        expect(plotted(page, "actions")).to_have_text(str(actions[step]))
        expect(plotted(page, "health")).to_have_text(f"{batch['health'][step, 0]:g}")
        assert "the action that followed the frame" in page.locator('[data-column="actions"]').text_content()
        page.wait_for_url(f"**step={step}*")
        page.keyboard.press("End")
        at_step(page, last)
        expect(plotted(page, "actions")).to_have_text("none")


def test_a_line_passes_through_its_values_and_the_cursor_is_shared(opened, worked):
    with opened(worked, "episode/0?step=1") as page:
        at_step(page, 1)
        expect(plotted(page, "reward")).to_have_text("5")
        line = page.locator('[data-column="reward"] canvas')
        page.wait_for_selector('[data-column="reward"] .high:not(:empty)')
        drawn = pixels(line).any(0)
        heights = [np.flatnonzero(drawn[:, int((step + 0.5) * drawn.shape[1] / 4)]).mean() for step in range(3)]
        assert [5 * (heights[0] - own) / (heights[0] - heights[1]) for own in heights] == pytest.approx(
            [0, 5, 1], abs=0.15
        )
        line.click(position={"x": drawn.shape[1] * 0.6, "y": 20})
        at_step(page, 2)
        expect(plotted(page, "state")).to_have_text("12")
        middles = [(box := own.bounding_box())["x"] + box["width"] / 2 for own in page.locator(".cursor").all()]
        assert len(middles) == 4 and max(middles) - min(middles) < 1.5


def test_cameras_play_together_also_from_a_bucket(opened, buckets, tmp_path):
    source = write_lerobot(tmp_path / "source", make_episodes((3, 70)), codec="b-frames", cameras=("front", "side"))
    with opened(push(fetch(source, tmp_path / "store"), "s3://lab/store"), "episode/1") as page:
        at_step(page, 0)
        page.keyboard.press("Space")
        page.wait_for_selector('main[data-exact="false"]')
        seen = page.evaluate(
            "() => [document.querySelector('main').dataset.step, "
            f"[...document.querySelectorAll('.screen canvas')].map({PIXELS})]"
        )
        frames = np.uint8([values for _, _, values in seen[1]]).reshape(2, 64, 128, 4).transpose(0, 3, 1, 2)
        assert read_off(frames) == [[1, int(seen[0])]] * 2
        at_step(page, 69)
        page.keyboard.press("Shift+ArrowLeft")
        at_step(page, 59)
        assert [read_off(pixels(own)) for own in page.locator(".screen canvas").all()] == [[1, 59]] * 2
        page.keyboard.press("p")
        expect(page.locator("h2")).to_have_text("Episode 0")


def test_a_frame_that_cannot_be_decoded_shows_its_error_and_the_rest_goes_on(opened, tmp_path):
    pictures = [encode(frame(0, step)) for step in range(6)]
    pictures[3] = pictures[3][:50] + bytes(20) + pictures[3][70:]
    rows = {"image": pictures, "other": [encode(frame(1, step)) for step in range(6)], "action": [1, 2, 3, 4, 5, None]}
    with opened(fetch(save_table(tmp_path / "a.parquet", rows), tmp_path / "store"), "episode/0?step=3") as page:
        at_step(page, 3)
        expect(page.locator(".screen").first).to_contain_text("Cannot decode 'image' at episode 0, step 3")
        assert read_off(pixels(page.locator(".screen canvas").last)) == [1, 3]
        page.keyboard.press("Home")
        at_step(page, 0)
        page.keyboard.press("Space")
        at_step(page, 5)
        assert read_off(pixels(page.locator(".screen canvas").first)) == [0, 5]
        page.get_by_role("link", name="findings").click()
        expect(page.locator(".notice")).to_contain_text("Cannot decode")


def test_the_table_sorts_and_filters_and_its_address_says_how(opened, tmp_path):
    def episode(id):
        frames = np.stack([frame(id, step) for step in range(id % 7 + 2)])
        return {
            MARKUP: frames,
            "action": np.arange(id % 7 + 1),
            "reward": np.ones(id % 7 + 1),
            "task": [MARKUP, "b"][id % 2],
        }

    with opened(fetch(map(episode, range(60)), tmp_path / "store")) as page:
        expect(listed(page)).to_have_count(50)
        expect(page.locator("td.task").first).to_have_text(MARKUP)
        expect(page.locator(".thumbnail img").nth(3)).not_to_have_js_property("naturalWidth", 0)
        thirds = np.stack(np.split(pixels(page.locator(".thumbnail img").nth(3)), 3, 2))
        assert read_off(thirds) == [[3, 0], [3, 2], [3, 4]]
        page.get_by_role("button", name="Next").click()
        expect(listed(page)).to_have_text(list(map(str, range(50, 60))))
        for name, typed in (("task", "onerror"), ("where", "return >= 6")):
            page.locator(f"[name={name}]").fill(typed)
            page.keyboard.press("Enter")
        page.get_by_role("button", name="length").click()
        expected = ["12", "26", "40", "54", "6", "20", "34", "48"]
        expect(listed(page)).to_have_text(expected)
        page.reload()
        expect(listed(page)).to_have_text(expected)
        page.locator("td.task").nth(3).click()
        expect(page.locator("figcaption")).to_have_text(MARKUP)
        page.keyboard.press("n")
        expect(page.locator("h2")).to_have_text("Episode 6")
        page.get_by_role("link", name="Episodes").last.click()
        page.locator("[name=where]").fill("colour > 1")
        page.keyboard.press("Enter")
        expect(page.locator(".notice")).to_contain_text("names no fact")


def test_a_finding_leads_to_its_episode_and_step(opened, tmp_path):
    rng = np.random.default_rng(0)
    episodes = [{"state": rng.normal(size=(21, 2)), "action": rng.normal(size=(20, 2))} for _ in range(4)]
    episodes[2]["state"][13, 1] = np.nan
    with opened(fetch(episodes, tmp_path / "store"), "findings") as page:
        page.get_by_role("link", name="episode 2, step 13").click()
        at_step(page, 13)
        expect(plotted(page, "state").last).to_have_text("NaN")
        page.get_by_role("link", name="Episodes").last.click()
        expect(listed(page)).to_have_text(["2"])


def test_marks_outlast_a_restart_and_their_command_applies_them(opened, tmp_path):
    before = contents(
        store := fetch(write_lerobot(tmp_path / "source", make_episodes((4, 3, 15))), tmp_path / "my store")
    )
    with opened(store, "episode/2?step=2") as page:
        at_step(page, 2)
        for key in ("[", "Shift+ArrowRight", "]"):
            page.keyboard.press(key)
        expect(page.locator(".spans .kept")).to_contain_text("keep 2 to 12")
        page.keyboard.press("p")
        expect(page.locator("h2")).to_have_text("Episode 1")
        page.keyboard.press("x")
        expect(page.locator(".drop")).to_have_text("Dropped")
        page.reload()
        expect(page.locator(".drop")).to_have_text("Dropped")
    with opened(store, "marks") as page:
        expect(page.locator("pre").last).to_have_text("--exclude 1")
        with page.expect_download() as download:
            page.get_by_text("Download the spans file").click()
        assert download.value.path().read_text() == "episode,start,stop\n0,0,4\n2,2,13\n"
        command = page.locator("pre").first.text_content()
        page.get_by_role("button", name="Unmark").first.click()
        expect(page.locator("pre")).to_have_count(1)
    run(*shlex.split(command)[1:])
    kept = read_off(everything(tmp_path / "my store-kept", Windows(0))["pixel_values"][:, 0])
    assert kept == [[0, step] for step in range(4)] + [[2, step] for step in range(2, 13)] and contents(store) == before


def places(card):
    return [read_off(pixels(own)) for own in card.locator("img").all()]


def test_ready_made_shards_show_their_own_crops_and_padding(opened, doom, tmp_path):
    options = {"context": 2, "resize": "30x40", "crop": 24}
    ready, exact = (shard(doom, tmp_path / kind, dtype=kind, **options) for kind in ("float32", "uint8"))
    batch = next(own for own in torch.load(exact / "train/shard-00000.pt") if (own["step"] == 1).any())
    place = int((batch["step"] == 1).nonzero()[0])
    with opened(ready, f"samples?at={batch['episode'][place]}:1") as page:
        expect(page.locator(".panels figure")).to_have_class(["padding", "plain", "target"])
        assert np.array_equal([pixels(own) for own in page.locator(".panels img").all()], batch["pixel_values"][place])
        page.get_by_role("button", name="Other samples").click()
        expect(page.locator(".sample")).to_have_count(8)


def test_goals_and_pairs(opened, store, tmp_path):
    with opened(build(store, tmp_path / "goals", Goals(mix="final=1")), "episode/5?step=3") as page:
        at_step(page, 3)
        page.get_by_role("link", name="Its sample").click()
        expect(page.locator(".card")).to_contain_text("goal: final")
        assert places(page.locator(".card")) == [[5, 3], [5, 4], [5, 11]]
    with opened(build(store, tmp_path / "pairs", Pairs(length=2, size=8)), "samples") as page:
        expect(page.locator(".sample").first).to_contain_text("better")
        for card in page.locator(".sample").first.locator(".card").all():
            episode, step = places(card)[-1]
            assert card.locator("h3 a").get_attribute("href") == f"#/episode/{episode}?step={step}"


def test_a_critics_worst_mistakes_come_first(opened, store, tmp_path):
    def guess(batch):
        return batch["step"] / 11 + ((batch["episode"] == 5) & (batch["step"] == 2)) * 7

    critic = build(
        derive(store, tmp_path / "scored", name="guess", function=guess), tmp_path / "set", Critic(labels="progress")
    )
    with opened(critic, "samples") as page:
        expect(page.locator(".sample").first).to_contain_text("label 0.182, score 7.18")
        assert places(page.locator(".sample").first) == [[5, 2]]
        notes = [note.replace(",", "").split() for note in page.locator(".sample > .tag").all_text_contents()]
        errors = [abs(float(note[1]) - float(note[3])) for note in notes]
        assert len(errors) > 2 and errors == sorted(errors, reverse=True)


def test_a_mixs_episode_has_only_its_own_robots_streams(opened, tmp_path):
    depth = np.full((4, 16, 32), 1000, np.uint16)
    arm = {"front": np.stack([frame(0, 0)] * 4), "depth": depth, "state": np.ones((4, 3)), "action": np.ones((3, 3))}
    cart = {"state": np.ones((4, 2)), "action": np.ones((3, 2))}
    mix = merge([fetch([arm], tmp_path / "arm"), fetch([cart], tmp_path / "cart")], tmp_path / "mix", pad=True)
    with opened(mix, "episode/0") as page:
        expect(page.locator("figcaption")).to_have_text(["front", "depth"])
        expect(plotted(page, "action")).to_have_count(3)
        page.keyboard.press("n")
        expect(plotted(page, "action")).to_have_count(2)
        expect(page.locator(".screen")).to_have_count(0)
