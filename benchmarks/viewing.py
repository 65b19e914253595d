"""`rl-prep view` in headless Chromium, which shares the cores with it."""

import os
import statistics
import time
from contextlib import closing

import numpy as np
import psutil

import rl_prep
from benchmarks import inputs
from benchmarks.harness import ROBOT_PYTHON, Side
from tests.browser import chromium
from tests.browser import viewing as serving

EPISODES, STEPS, PASSES = 20_000, 200, 6
# Plays to the end, and gives the seconds and the number of different steps that were drawn.
PLAY = """async (last) => {
    const [main, drawn, start] = [document.querySelector("main"), new Set(), performance.now()];
    await new Promise((done) => {
        new MutationObserver(() => (drawn.add(main.dataset.step), drawn.has(String(last)) && done()))
            .observe(main, { attributeFilter: ["data-step"] });
        document.querySelector(".play").click();
    });
    return [(performance.now() - start) / 1000, drawn.size];
}"""


def _private_mib(processes):
    lines = (line for own in processes for line in open(f"/proc/{own.pid}/status"))  # noqa: SIM115
    return sum(int(line.split()[1]) / 1024 for line in lines if line.startswith("RssAnon"))


def _table(browser, store):
    """The seconds from the command to its address, to the table, and to the table in another order."""
    with browser.new_page() as page:
        start = time.perf_counter()
        with serving(store) as (url, _):
            times = [time.perf_counter()]
            page.goto(url)
            page.wait_for_selector("tbody tr")
            times.append(time.perf_counter())
            page.locator("[name=where]").fill("max(rewards) > 0")
            page.keyboard.press("Enter")
            page.wait_for_selector(".tests")
            return times[0] - start, times[1] - start, time.perf_counter() - times[1]


def _playing(browser, store):
    with serving(store) as (url, server), browser.new_page(viewport={"width": 1400, "height": 900}) as page:
        print("\n| Pass | Steps/s | Share drawn | Server, MiB | Browser, MiB |\n|---|--:|--:|--:|--:|")
        for number in range(PASSES):
            page.goto(f"{url}#/episode/{number % 2}")
            # wait_for_selector would return a handle, which keeps the old episode's elements in memory.
            page.locator(f'h2:text-is("Episode {number % 2}")').wait_for()
            page.locator('main[data-exact="true"]').wait_for()
            last = int(page.locator(".timeline").get_attribute("aria-valuemax"))
            seconds, drawn = page.evaluate(PLAY, last)
            own = [child for child in psutil.Process().children(recursive=True) if "chrom" in child.name()]
            sizes = f"{_private_mib([server]):.0f} | {_private_mib(own):.0f}"
            print(f"| {number + 1} | {last / seconds:.1f} | {min(drawn / last, 1):.2f} | {sizes} |")


def viewing(work):
    os.environ["XDG_DATA_HOME"] = str(work)
    inputs.write_small_frames(work / "frames.npz", EPISODES * STEPS, side=16, episode=STEPS)
    store = rl_prep.fetch(work / "frames.npz", work / "many")
    with chromium() as browser:
        times = np.array([_table(browser, store) for _ in range(3)]).T
        print(f"\n| {EPISODES:,} episodes of {STEPS} frames | Seconds |\n|---|--:|")
        labels = ("From the command to its address", "From the command to the table", "A --where test on every row")
        print(
            *(f"| {label} | {statistics.median(own):.2f} |" for label, own in zip(labels, times, strict=True)), sep="\n"
        )
        if ROBOT_PYTHON.exists():
            with closing(Side(ROBOT_PYTHON, "robot_peers", work)) as peers:
                peers("record")
            _playing(browser, rl_prep.fetch(work / "robot", work / "robot-store"))
