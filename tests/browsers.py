"""A page in headless Chromium that can reach one server and nothing else."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


@contextmanager
def browser_page(url, **options):
    """It fails if the page throws, breaks its content security policy, or asks for anything from elsewhere."""
    problems = []

    def refuse(route):
        problems.append(route.request.url)
        route.abort()

    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(**options)
        page.route(lambda address: not address.startswith(url), refuse)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        yield page
    assert not problems
