"""An S3 server on loopback, which notes every request. It is moto, and the client is s3fs."""

import contextlib
import logging
import os
import re
import threading
from typing import NamedTuple
from unittest import mock

import fsspec

BUCKET = "s3://runs"


class Request(NamedTuple):
    user: str
    method: str
    path: str
    size: int
    """Of the answer's body."""


def connect(user="tests"):
    """Points this process at the server of `serving`. The server notes `user` with each request."""
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    assert endpoint.startswith("http://127.0.0.1:")
    fsspec.config.conf["s3"] = {"endpoint_url": endpoint, "key": user, "secret": "dummy"}
    return fsspec.filesystem("s3")


@contextlib.contextmanager
def serving():
    """Yields the list of requests. Processes that start meanwhile have to call `connect`."""
    # Here, or every rank would spend seconds on them.
    from moto.server import create_backend_app
    from werkzeug.serving import make_server
    from werkzeug.wrappers import Response

    requests, app, one_at_a_time = [], create_backend_app("s3"), threading.Lock()

    def noting(environ, start_response):
        with one_at_a_time:  # S3's operations are atomic, and moto's are not
            response = Response.from_app(app, environ, buffered=True)
        user = re.search(r"Credential=([^/]*)", environ["HTTP_AUTHORIZATION"])[1]
        path, size = environ["PATH_INFO"], len(response.get_data())
        requests.append(Request(user, environ["REQUEST_METHOD"], path, size))
        return response(environ, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, noting, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    try:
        with mock.patch.dict(os.environ, environment), mock.patch.dict(fsspec.config.conf):
            fs = connect()
            if not fs.exists(BUCKET):  # moto keeps its buckets for the life of the process
                fs.mkdir(BUCKET)
            yield requests
    finally:
        server.shutdown()
