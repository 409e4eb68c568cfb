import os
import signal

import pytest

from tests.cluster import counting, is_gone, until

pytestmark = pytest.mark.faults


async def test_a_local_replica_that_stays_frozen_is_replaced(cluster):
    head = await cluster.head("synthetic", up=1)
    pid = head.busiest()["pid"]
    os.kill(pid, signal.SIGSTOP)
    await until(lambda: is_gone(pid), 90)
    assert await head.stream().whole() == counting(16)
