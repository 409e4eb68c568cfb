"""Traces reach the OpenTelemetry Collector's own OTLP receiver, which otel-tui has built in."""

import os
import pty
import re
import socket
import subprocess
import termios
from contextlib import suppress

from tests.cluster import free_port, synthetic, until


async def test_the_collector_takes_a_requests_spans_as_one_trace(cluster):
    port, (screen, terminal), drawn = free_port(), pty.openpty(), bytearray()
    termios.tcsetwinsize(terminal, (50, 200))
    os.set_blocking(screen, False)

    def shows(*texts):
        with suppress(BlockingIOError):
            drawn.extend(os.read(screen, 1 << 20))
        plain = re.sub(rb"\x1b(\[[0-9;?]*[A-Za-z]|\(B|\]8;;\x1b\\)", b"", drawn).decode(errors="replace")
        return all(text in plain for text in texts)

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    ports = ("--http", str(port), "--grpc", str(free_port()))
    viewer = subprocess.Popen(
        ["setsid", "--ctty", "otel-tui", "--host", "127.0.0.1", *ports, "--disable-internal-metrics"],
        env=os.environ | {"TERM": "xterm", "HOME": str(cluster.folder)},
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal),
    )
    try:
        await until(lambda: shows("Traces") and listens())
        pipeline = cluster.pipeline(synthetic("first-stage"), synthetic("second-stage"))
        flags = ("--otlp-traces-endpoint", f"http://127.0.0.1:{port}")
        head = await cluster.head(pipeline, *flags, up=2, env={"OTEL_BSP_SCHEDULE_DELAY": "50"})
        await head.stream(3, headers={"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}).whole()
        await until(lambda: shows("omnifleet"))
        drawn.clear()
        os.write(screen, b"\r")  # Opens the selected trace.
        await until(lambda: shows("first-stage", "second-stage", "ab" * 16))
    finally:
        viewer.kill()
        viewer.wait()
        os.close(screen)
        os.close(terminal)
