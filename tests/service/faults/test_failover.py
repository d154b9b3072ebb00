"""A Redis that changes its primary. tests/service/drills has more kinds of failover, and times them."""

from tests.service.failover import OneName, Sentinels, check_failover
from tests.service.harness import HOST_PREFIX, Server, new_module, problem, wait_for


def test_sentinels_replace_a_killed_primary_under_load(tmp_path):
    with Sentinels(tmp_path) as store:
        check_failover(tmp_path, store, store.kill)


def test_a_node_leaves_a_demoted_redis_and_restores_the_jobs_that_it_lost(tmp_path):
    with OneName(tmp_path) as store, Server(tmp_path, f"--redis-url={store.url}") as server:
        key = server.compile(module := new_module())["key"]
        wait_for(lambda: store.replica.client.exists(f"{HOST_PREFIX}:entry:{key}"))
        store.replica.client.replicaof("NO", "ONE")  # The failover loses whatever is written from now on.
        job = server.wait_for_job(server.submit(new_module()))
        lost = [f"hlokiln:v1:blob:job:{job['id']}", f"{HOST_PREFIX}:entry:{job['result']['key']}"]
        assert not store.replica.client.exists(*lost)
        store.demote()
        for reply in (server.get("/readyz"), server.post(new_module())):
            assert "read only replica" in problem(reply, 503)
        assert server.metric("hlokiln_cache_up") == 0
        store.target = store.replica
        wait_for(lambda: server.get("/readyz").status == 200)
        wait_for(lambda: store.replica.client.exists(*lost) == 2)
        assert [server.compile(body)["cache"] for body in (module, new_module())] == ["hit", "miss"]
    assert "Traceback" not in server.log
