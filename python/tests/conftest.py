import asyncio
import contextlib
import threading

import pytest
from support import PATIENCE, Blocking, Server

import farleaf
import farleaf.aio


@pytest.fixture(scope="session", params=["shm", "tcp"])
def url(request):
    with farleaf.local(2, size=128 << 20, fabric=request.param, timeout=PATIENCE) as owner:
        assert owner.fabrics() == [request.param]
        yield owner.url


@contextlib.contextmanager
def loop_in_thread():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.fixture
def client(url):
    """A blocking client of a cluster that has no trees."""
    with farleaf.connect(url, timeout=PATIENCE) as client:
        for name in client.list_trees():
            client.drop_tree(name)
        yield client


@pytest.fixture
def tree(client):
    return client.open_tree("t")


@pytest.fixture(params=["blocking", "aio"])
def any_client(request, client):
    """The same, and then one from `farleaf.aio`."""
    if request.param == "blocking":
        yield client
        return
    with loop_in_thread() as loop:
        connecting = farleaf.aio.connect(client.url, timeout=PATIENCE)
        inner = asyncio.run_coroutine_threadsafe(connecting, loop).result()
        with contextlib.closing(Blocking(inner, loop)) as mirror:
            yield mirror


@pytest.fixture
def any_tree(any_client):
    return any_client.open_tree("t")


@pytest.fixture
def start_server():
    with contextlib.ExitStack() as stack:

        def start(*flags):
            server = Server(*flags)
            stack.callback(server.kill)
            return server

        yield start


@pytest.fixture
def server(start_server):
    return start_server()
