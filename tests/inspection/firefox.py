"""Firefox over WebDriver BiDi, with the few names of a Playwright page that the tests use."""

import itertools
import json
import re
import subprocess
import time
from contextlib import contextmanager

from websockets.sync.client import connect

_PATIENCE = 300  # seconds, since a busy machine is no fault of the page
# WebDriver's code points for the keys that type no character.
_KEYS = {
    "Tab": "\ue004", "Enter": "\ue006", "Shift": "\ue008", "Control": "\ue009", "Escape": "\ue00c", "End": "\ue010",
    "Home": "\ue011", "ArrowLeft": "\ue012", "ArrowUp": "\ue013", "ArrowRight": "\ue014", "ArrowDown": "\ue015",
}  # fmt: skip


@contextmanager
def running(path, profile):
    (profile / "user.js").write_text('user_pref("network.dns.disabled", true);\n')
    command = [path, "--headless", "--offline", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
    log = profile / "errors.log"  # a pipe that nobody reads would fill, and stop Firefox
    with log.open("w") as errors, subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors) as process:
        try:
            while not (found := re.search(r"(ws://\S+)\n", text := log.read_text(errors="replace"))):
                assert process.poll() is None, text
                time.sleep(0.1)
            patient = {"open_timeout": _PATIENCE, "ping_interval": None}
            with connect(f"{found[1]}/session", max_size=None, proxy=None, **patient) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()


class Firefox:
    """One tab. `problems` collects the errors in its console, and none from the browser's own tabs."""

    def __init__(self, socket):
        self._socket, self._numbers, self.problems = socket, itertools.count(), []
        self.keyboard = self
        self._send("session.new", capabilities={})
        self._tab = self._send("browsingContext.create", type="tab")["context"]
        self._send("session.subscribe", events=["log.entryAdded"], contexts=[self._tab])
        self._send("browsingContext.setViewport", context=self._tab, viewport={"width": 1280, "height": 720})

    def _send(self, method, **parameters):
        self._socket.send(json.dumps({"id": next(self._numbers), "method": method, "params": parameters}))
        while (reply := json.loads(self._socket.recv(timeout=_PATIENCE)))["type"] == "event":
            if reply["params"]["level"] == "error":
                self.problems.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]

    def goto(self, url):
        self._send("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def evaluate(self, code):
        """Like Playwright, it calls a function and awaits a promise."""
        called = "(async (value) => JSON.stringify(await (typeof value === 'function' ? value() : value) ?? null))"
        target = {"context": self._tab}
        reply = self._send("script.evaluate", expression=f"{called}({code})", target=target, awaitPromise=True)
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])

    def act(self, *sources):
        self._send("input.performActions", context=self._tab, actions=sources)

    def press(self, chord):
        keys = [_KEYS.get(key, key) for key in re.split(r"\+(?=.)", chord)]
        down, up = ([{"type": kind, "value": key} for key in keys] for kind in ("keyDown", "keyUp"))
        self.act({"type": "key", "id": "keys", "actions": [*down, *reversed(up)]})

    def insert_text(self, text):
        for character in text:
            self.press(character)

    def touch(self, *fingers):
        """Each finger is a list of points, which all fingers pass together."""

        def source(number, points):
            first, *rest = ({"type": "pointerMove", "x": round(x), "y": round(y)} for x, y in points)
            actions = [first, {"type": "pointerDown", "button": 0}, *rest, {"type": "pointerUp", "button": 0}]
            return {
                "type": "pointer",
                "id": f"finger{number}",
                "parameters": {"pointerType": "touch"},
                "actions": actions,
            }

        self.act(*itertools.starmap(source, enumerate(fingers)))
