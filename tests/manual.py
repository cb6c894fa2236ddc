"""Does what a page of the manual tells its reader to do, in the current folder: `python manual.py PAGE [SECTION]`.

The fenced blocks run in order. Python blocks share their names. A shell block whose last line ends in `&` leaves that
server running. A block that starts with a file's name in a comment is saved as that file. A `text` block is what the
block before it prints, with `...` for anything.
"""

import contextlib
import io
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

FILE_NAME = re.compile(r"(?://|/\*|<!--) *([\w./-]+\.\w+) *(?:\*/|-->)?\n")
# The tests' environment has all that a page tells its reader to install.
INSTALLATION = re.compile(r"^pip install .*\n", re.MULTILINE)


def blocks_of(text, section=None):
    if section:
        text = re.search(rf"^## {section}\n(.*?)(?=^## |\Z)", text, re.DOTALL | re.MULTILINE)[1]
    return re.findall(r"^```(\w*)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(command, port):
    with subprocess.Popen(shlex.split(command)) as server:
        try:
            deadline = time.monotonic() + 600
            while not is_listening(port):
                assert server.poll() is None and time.monotonic() < deadline, f"this did not start: {command}"
                time.sleep(0.05)
            yield
        finally:
            server.terminate()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def run_shell(script, port, servers):
    *earlier, last = INSTALLATION.sub("", script).splitlines() or [""]
    server = re.fullmatch(r"(.*) &(?: +#.*)?", last)
    command = ["bash", "-e", "-o", "pipefail", "-c", "\n".join(earlier if server else [*earlier, last])]
    environment = {**os.environ, "no_proxy": "localhost,127.0.0.1"}
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout
    if server:
        servers.enter_context(serving(server[1], port))
    return printed


def check_printed(expected, printed):
    for line in expected.splitlines():
        pattern = ".*".join(re.escape(part) for part in " ".join(line.split()).split("..."))
        found = any(re.fullmatch(pattern, " ".join(each.split())) for each in printed.splitlines())
        assert found or not line.strip(), f"the page shows {line!r}, but this was printed:\n{printed}"


def follow(page, section=None):
    """Gives the names that the Python blocks defined."""
    blocks, port = blocks_of(Path(page).read_text("utf-8"), section), free_port()
    assert blocks, "there is nothing to run"
    names, printed = {"__name__": "__main__"}, ""
    with contextlib.ExitStack() as servers:
        for number, (language, code) in enumerate(blocks, 1):
            code = re.sub(r"(?<=:)8000\b|(?<=--port )8000\b", str(port), code)
            if language == "python":
                with contextlib.redirect_stdout(io.StringIO()) as output:
                    exec(compile(code, f"<block {number} of {Path(page).name}>", "exec"), names)
                printed = output.getvalue()
            elif language == "sh":
                printed = run_shell(code, port, servers)
            elif language == "text":
                check_printed(code, printed)
            else:
                name = FILE_NAME.match(code)
                assert name, f"block {number} would be neither run nor saved"
                Path(name[1]).write_text(code, "utf-8")
    return names


if __name__ == "__main__":
    follow(*sys.argv[1:])
