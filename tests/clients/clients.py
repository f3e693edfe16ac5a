"""Real clients with their own retry logic. Each makes two calls, and prints how each one ended.

Usage: clients.py urllib3|openai ADDRESS, or clients.py grpc ADDRESS APPLICATION_ADDRESS
"""

import json
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

Call = Callable[[], str]
KEY = "sk-alice"
PATIENCE_SECONDS = 40


@contextmanager
def urllib3_client(address: str) -> Iterator[Call]:
    import urllib3

    with urllib3.PoolManager(retries=urllib3.Retry(total=1), timeout=PATIENCE_SECONDS) as pool:
        yield lambda: str(pool.request("GET", f"http://{address}/", headers={"Authorization": f"Bearer {KEY}"}).status)


@contextmanager
def openai_client(address: str) -> Iterator[Call]:
    import openai

    def call() -> str:
        try:
            return client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}]).id
        except openai.RateLimitError as error:
            return f"RateLimitError: {error.body}"

    with openai.OpenAI(base_url=f"http://{address}/v1", api_key=KEY, max_retries=1, timeout=PATIENCE_SECONDS) as client:
        yield call


@contextmanager
def grpc_client(address: str, application_address: str) -> Iterator[Call]:
    """Also serves the echo service that nginx passes the calls to."""
    import grpc

    handlers = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _context: request)}
    application = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("test.Service", handlers)])
    application.add_insecure_port(application_address)
    application.start()

    # Its own backoff is far too short, so only the server's pushback gets the retry through.
    policy = {
        "maxAttempts": 2,
        "initialBackoff": "0.01s",
        "maxBackoff": "0.01s",
        "backoffMultiplier": 1,
        "retryableStatusCodes": ["RESOURCE_EXHAUSTED"],
    }
    config = {"methodConfig": [{"name": [{"service": "test.Service"}], "retryPolicy": policy}]}

    def call() -> str:
        echo = channel.unary_unary("/test.Service/Echo")
        try:
            return echo(b"echoed", metadata=[("authorization", f"Bearer {KEY}")], timeout=PATIENCE_SECONDS).decode()
        except grpc.RpcError as error:
            return error.code().name

    with grpc.insecure_channel(address, [("grpc.service_config", json.dumps(config))]) as channel:
        yield call
    application.stop(grace=None).wait()


def main(name: str, *addresses: str) -> None:
    clients = {"urllib3": urllib3_client, "openai": openai_client, "grpc": grpc_client}
    with clients[name](*addresses) as call:
        print(call())
        print(call())


if __name__ == "__main__":
    main(*sys.argv[1:])
