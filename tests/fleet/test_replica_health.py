import urllib.error
import urllib.request

from tests.cluster import counting, free_port, synthetic, until


def get(port, path):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""


async def test_its_probes_follow_a_replica_from_loading_to_draining(cluster):
    def probes():
        return [get(port, path)[0] for path in ("/health", "/started", "/ready")]

    pipeline, port, coordinator = cluster.pipeline(synthetic(token_ms=10, load_s=2)), free_port(), free_port()
    replica = cluster.replica(pipeline, f"127.0.0.1:{coordinator}", "--health-port", port)
    await until(lambda: probes() == [200, 503, 503])
    await until(lambda: probes() == [200, 200, 503])
    assert "no coordinator or head" in get(port, "/ready")[1]

    coordinating = cluster.coordinator(coordinator)
    head = await cluster.head(
        pipeline, "--worker-backend", "none", coordinator=f"127.0.0.1:{coordinator}", up=1
    )
    streams = await head.flowing(3, 200)
    coordinating.kill()
    await until(lambda: replica.log.count("cannot be reached") == 2)
    assert probes() == [200, 200, 200]
    assert 'omnifleet_replica_load{stage="only"} 3.0' in get(port, "/metrics")[1]

    replica.terminate()
    await until(lambda: probes() == [200, 200, 503])
    assert [await stream.whole() for stream in streams] == [counting(200)] * 3
    assert await replica.exit_status() == 0
