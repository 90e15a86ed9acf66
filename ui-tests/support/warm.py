"""A Python that has imported torch already, which would take each kernel and each program seconds.

    warm.py serve                  forks a new process for each request
    warm.py -c CODE | -m MODULE    stands in for that process: same folder, streams, signals and exit

gradviz itself is not imported beforehand, so every test loads it as a user does.
"""

import atexit
import contextlib
import gc
import json
import os
import runpy
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path

ADDRESS = os.environ["GRADVIZ_WARM_SOCKET"]


def serve() -> None:
    with socket.create_server(ADDRESS, family=socket.AF_UNIX) as server:
        print("listening", flush=True)
        signal.signal(signal.SIGTERM, lambda *_: (Path(ADDRESS).unlink(), os._exit(0)))
        connection, _ = server.accept()
        _import_slow_packages()  # only now, since some runs of the tests need no Python
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while os.fork():
            connection.close()
            connection, _ = server.accept()
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    _run(connection)


def _import_slow_packages() -> None:
    os.environ["PYDEVD_DISABLE_FILE_VALIDATION"] = "1"
    import ipykernel.debugger
    import ipykernel.kernelapp  # noqa: F401
    import torch

    torch.optim.SGD([torch.ones(1)])  # the first optimizer imports as much again
    gc.freeze()


def _run(connection: socket.socket) -> None:
    os.setsid()
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    lines = connection.makefile()
    (flag, program, *arguments), folder, environment = json.loads(lines.readline())
    os.chdir(folder)
    os.environ.update(environment)
    sys.argv, sys.path[0] = [flag, *arguments], ""

    def obey() -> None:
        for number in lines:
            os.killpg(0, int(number))
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=obey, daemon=True).start()
    try:
        if flag == "-m":
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            exec(compile(program, "<string>", "exec"), {"__name__": "__main__"})
        connection.sendall(b"ok")
    except BaseException:
        traceback.print_exc()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)  # taking torch apart is slow too


def stand_in() -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(ADDRESS)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps([sys.argv[1:], str(Path.cwd()), dict(os.environ)]).encode() + b"\n")
        signal.signal(signal.SIGINT, lambda number, _: connection.sendall(b"%d\n" % number))
        with contextlib.suppress(ConnectionError):
            sys.exit(connection.makefile().read() != "ok")
    sys.exit(1)


if __name__ == "__main__":
    serve() if sys.argv[1] == "serve" else stand_in()
