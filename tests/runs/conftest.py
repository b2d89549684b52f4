"""A stand-in for Google Cloud Storage on loopback: what gcsfs, TensorStore and tensorboardX use of its JSON API."""

import base64
import hashlib
import json
import os
import re
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest


class Bucket(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Request)
        self.objects, self.uploads, self.strays = {}, {}, []
        self.uploaded = []  # the name and size of each upload
        self.lock, self.generations = threading.Lock(), count(1)

    def handle_error(self, request, client_address):
        """gcsfs drops the requests that it no longer needs."""

    def store(self, name, content):
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        checksum = base64.b64encode(hashlib.md5(content).digest()).decode()
        facts = {"kind": "storage#object", "bucket": "bucket", "name": name, "size": str(len(content))}
        facts |= {"generation": str(next(self.generations)), "updated": now, "timeCreated": now, "md5Hash": checksum}
        self.objects[name] = facts, content
        return 200, facts

    def listing(self, prefix="", delimiter="", startOffset="", endOffset="\U0010ffff", **_):
        names = [name for name in sorted(self.objects) if name.startswith(prefix) and startOffset <= name < endOffset]
        deeper = [name for name in names if delimiter and delimiter in name[len(prefix) :]]
        prefixes = sorted({name[: name.index(delimiter, len(prefix)) + 1] for name in deeper})
        items = [self.objects[name][0] for name in names if name not in deeper]
        found = {"items": items, "prefixes": prefixes}
        return 200, {"kind": "storage#objects"} | {key: value for key, value in found.items() if value}


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, *headers = self.answer(urlsplit(self.path), body)
        if not isinstance(content, bytes):
            content = json.dumps(content or {"error": {"code": status, "message": "refused"}}).encode()
        self.send_response(status)
        for name, value in [("Content-Type", "application/json"), ("Content-Length", len(content)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = do_CONNECT = respond

    def answer(self, url, body):
        bucket, query = self.server, dict(parse_qsl(url.query))
        route = re.fullmatch(r"(/upload|/download)?/storage/v1/b/bucket(/o)?(?:/([^/]+))?(/compose)?", url.path)
        if url.netloc or not route:
            bucket.strays.append(self.path)
            return 403, None
        if not route[2]:
            return 200, {"kind": "storage#bucket", "name": "bucket"}
        if route[1] == "/upload":
            return self.upload(query, body)
        if not route[3]:
            return bucket.listing(**query)
        if (name := unquote(route[3])) not in bucket.objects:
            return 404, None
        facts, content = bucket.objects[name]
        if query.get("ifGenerationMatch", facts["generation"]) != facts["generation"]:
            return 412, None
        if query.get("ifGenerationNotMatch") == facts["generation"]:
            return 304, b""
        if route[4]:
            parts = [bucket.objects[part["name"]][1] for part in json.loads(body)["sourceObjects"]]
            return bucket.store(name, b"".join(parts))
        if self.command == "DELETE":
            del bucket.objects[name]
            return 204, b""
        return self.download(facts, content) if query.get("alt") == "media" else (200, facts)

    def download(self, facts, content):
        generation = ("x-goog-generation", facts["generation"])
        if "Range" not in self.headers:
            return 200, content, generation
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        places = range(len(content))[
            slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
        ]
        if not places:
            return 416, None
        span = ("Content-Range", f"bytes {places[0]}-{places[-1]}/{len(content)}")
        return 206, content[places.start : places.stop], generation, span

    def upload(self, query, body):
        bucket = self.server
        if "upload_id" in query:
            query, parts = bucket.uploads[query["upload_id"]]
            parts.append(body)
            body = b"".join(parts)
            if self.headers["Content-Range"].rpartition("/")[2] != str(len(body)):
                return 308, b"", ("Range", f"bytes=0-{len(body) - 1}")
        elif query["uploadType"] == "resumable":
            bucket.uploads[key := str(len(bucket.uploads))] = query | json.loads(body or "{}"), []
            return 200, b"", ("Location", f"http://{self.headers['Host']}{self.path}&upload_id={key}")
        elif query["uploadType"] == "multipart":
            line_end = b"\r\n" if b"\r\n" in body[:80] else b"\n"
            boundary = line_end + b"--" + self.headers.get_boundary().encode()
            facts, body = (part.split(2 * line_end, 1)[1] for part in (line_end + body).split(boundary)[1:3])
            query |= json.loads(facts)
        name = query["name"]
        generation = bucket.objects[name][0]["generation"] if name in bucket.objects else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, None
        bucket.uploaded.append((name, len(body)))
        return bucket.store(name, body)

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(tmp_path):
    """Serves gs://bucket to the processes that are started with its `environment`."""
    with Bucket() as server:
        host = f"127.0.0.1:{server.server_port}"
        server.environment = os.environ | {
            # gcsfs, without its look-up of the bucket's kind over gRPC
            "STORAGE_EMULATOR_HOST": f"http://{host}",
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "EPATH_USE_TF": "false",
            # TensorStore, which looks for no credentials when it has this token
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{host}",
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            # Google's clients, which give up on a missing file before they ask a metadata server
            "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "absent.json"),
            "GOOGLE_CLOUD_PROJECT": "none",
            "NO_GCE_CHECK": "true",
            # Anything else arrives here too, and fails the test.
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"), host),
            **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY", "grpc_proxy"), f"http://{host}"),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1"),
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
    assert not server.strays
