"""S3 and Google Cloud Storage on loopback, behind the real s3fs and gcsfs, with faults on demand."""

import contextlib
import importlib.metadata
import io
import json
import logging
import os
import re
import threading
import uuid

import fsspec
import pytest

MODULES = ("s3fs", "gcsfs", "moto", "flask", "flask_cors")

# With these, and explicit endpoints and credentials, no client looks for a metadata host or for a user's account.
_OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "no_proxy": "127.0.0.1",
}


def refusal(status, message="Please try again."):
    from werkzeug import Response

    return Response(json.dumps({"error": {"code": status, "message": message}}), status)


class Gcs:
    """The requests of the JSON API that a checkpoint needs, as a user who may touch objects but not buckets."""

    def __init__(self):
        self.buckets = {}

    def __call__(self, request):
        from werkzeug import Response

        match = re.fullmatch(r"(/upload|/download)?/storage/v1/b/([^/]+)(/o)?(?:/(.+))?", request.path)
        if not match:
            return refusal(403)
        service, bucket, has_objects, key = match.groups()
        if (objects := self.buckets.get(bucket)) is None:
            return refusal(404)
        if not has_objects:
            return refusal(403)
        if service == "/upload":
            key, objects[key] = self._parts(request)
        elif key is None:
            return Response(json.dumps(self._listing(bucket, objects, request.args)))
        elif key not in objects:
            return refusal(404)
        elif request.method == "DELETE":
            del objects[key]
            return Response(status=204)
        elif service == "/download":
            span = request.range.range_for_length(len(objects[key])) if request.range else (0, None)
            return Response(objects[key][slice(*span)], 206 if request.range else 200) if span else refusal(416)
        return Response(json.dumps(self._described(bucket, key, objects[key])))

    @staticmethod
    def _parts(request):
        assert request.args["uploadType"] == "multipart"
        boundary = b"\n--" + request.mimetype_params["boundary"].encode()
        metadata, data = (part.split(b"\n\n", 1)[1] for part in request.get_data().split(boundary)[:2])
        return json.loads(metadata)["name"], data

    @staticmethod
    def _described(bucket, key, data):
        return {"kind": "storage#object", "bucket": bucket, "name": key, "size": str(len(data))}

    def _listing(self, bucket, objects, query):
        """Pages are short, as the real ones may be."""
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter") or "\0"
        below = (key.removeprefix(prefix).partition(delimiter) for key in objects if key.startswith(prefix))
        entries = sorted({(prefix + name + slash, bool(slash)) for name, slash, _ in below})
        entries = [entry for entry in entries if entry[0] > query.get("pageToken", "")]
        page = entries[: min(int(query.get("maxResults", 1000)), 10)]
        return {
            "kind": "storage#objects",
            "items": [self._described(bucket, name, objects[name]) for name, is_prefix in page if not is_prefix],
            "prefixes": [name for name, is_prefix in page if is_prefix],
            **({"nextPageToken": page[-1][0]} if len(page) < len(entries) else {}),
        }


class Server:
    """One store. `fault(request, apply)`, if set, answers in its place, and `apply()` gives the store's answer."""

    def __init__(self, protocol):
        from werkzeug import Request
        from werkzeug.serving import make_server

        self.protocol, self.fault, self._lock = protocol, None, threading.Lock()
        self._store = Gcs() if protocol == "gs" else self._moto()
        self.http = make_server("127.0.0.1", 0, Request.application(self._answer), threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.http.port}"

    @staticmethod
    def _moto():
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug import Response

        app = create_backend_app("s3")

        def answer(request):
            environ = {**request.environ, "wsgi.input": io.BytesIO(request.get_data())}
            del environ["werkzeug.request"]
            return Response.from_app(app, environ, buffered=True)

        return answer

    def _answer(self, request):
        request.get_data()  # kept, so that the request can be applied after its connection has gone
        with self._lock:
            return self.fault(request, lambda: self._store(request)) if self.fault else self._store(request)

    def options(self):
        if self.protocol == "gs":
            return {"endpoint_url": self.endpoint, "token": "anon"}
        retries = {"retries": {"total_max_attempts": 1}}
        return {"endpoint_url": self.endpoint, "key": "dummy", "secret": "dummy", "config_kwargs": retries}

    def new_bucket(self):
        """The URL of an empty bucket."""
        name = uuid.uuid4().hex
        if self.protocol == "gs":
            self._store.buckets[name] = {}
        else:
            fsspec.filesystem("s3").mkdir(name)
        return f"{self.protocol}://{name}"

    @contextlib.contextmanager
    def failing(self, fault):
        self.fault = fault
        try:
            yield
        finally:
            with self._lock:
                self.fault = None


@contextlib.contextmanager
def serving(protocol):
    """Points this process and its children at a new server. The clients do not retry, which takes half a minute."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in _OFFLINE.items():
            patch.setenv(name, value)
        # Its default class asks gRPC for a bucket's kind. From this release on, it does not ask a plain HTTP endpoint.
        if [int(part) for part in importlib.metadata.version("gcsfs").split(".")[:2]] < [2026, 12]:
            patch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        if protocol == "gs":
            patch.setattr("gcsfs.retry.is_retriable", lambda error: False)
        for name in ("werkzeug", "gcsfs"):
            patch.setattr(logging.getLogger(name), "disabled", True)
        server = Server(protocol)
        patch.setitem(fsspec.config.conf, protocol, server.options())
        patch.setenv(f"FSSPEC_{protocol.upper()}", json.dumps(server.options()))
        threading.Thread(target=server.http.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.http.shutdown()
            fsspec.get_filesystem_class(protocol).clear_instance_cache()
