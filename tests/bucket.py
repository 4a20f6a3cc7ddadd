"""A flat bucket on this machine: as much of Cloud Storage's JSON API as its three clients use.

It has no folders, and nothing that renames more than one object.
"""

import base64
import hashlib
import http.server
import itertools
import json
import re
import threading
from urllib.parse import parse_qsl, unquote, urlsplit


class Bucket(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.generations, self.uploads = {}, {}, {}
        self.counter, self.lock = itertools.count(1), threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def environ(self):
        """Sends every client here, with no credentials to look for."""
        address = f"127.0.0.1:{self.server_port}"
        return {
            "STORAGE_EMULATOR_HOST": f"http://{address}",
            "FSSPEC_GCS": '{"token": "anon"}',
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_CLOUD_PROJECT": "none",
            "NO_GCE_CHECK": "true",
            "GCE_METADATA_HOST": address,
            "GCE_METADATA_ROOT": address,
            "GCE_METADATA_IP": address,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def handle_error(self, *_):
        """A client may hang up at any time."""

    def put(self, name, contents):
        self.objects[name], self.generations[name] = contents, next(self.counter)
        return self.describe(name)

    def describe(self, name):
        contents, time = self.objects[name], "2026-01-01T00:00:00.000Z"
        digest = base64.b64encode(hashlib.md5(contents).digest()).decode()
        numbers = {"size": str(len(contents)), "generation": str(self.generations[name])}
        times = {"updated": time, "timeCreated": time, "metageneration": "1"}
        return (
            {"kind": "storage#object", "bucket": "pod", "name": name, "md5Hash": digest}
            | numbers
            | times
        )


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        with self.server.lock:
            status, reply, *headers = self.route(url.path, dict(parse_qsl(url.query)), body)
        if status >= 400:
            reply = {"error": {"code": status, "message": reply}}
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in (("Content-Length", len(reply)), *headers):
            self.send_header(name, value)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def route(self, path, query, body):
        bucket, rest = re.search(r"/b/([^/]+)(.*)|$", path).groups()
        if bucket != "pod":
            return 404, "The specified bucket does not exist."
        if not rest.strip("/"):
            return 200, {"name": "pod", "kind": "storage#bucket"}
        name, *target = map(unquote, re.split("/rewriteTo/b/pod/o/|/moveTo/o/", rest[3:]))
        name, store = query.get("name", name), self.server
        generation = str(store.generations[name] if name in store.objects else 0)
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, "Precondition Failed"
        if path.startswith("/upload"):
            return self.upload(name, query, body)
        if not name:
            return 200, self.listing(query.get("prefix", ""), query.get("delimiter"))
        if name not in store.objects:
            return 404, "No such object"
        if "/moveTo/" in rest:
            return 200, store.put(*target, store.objects.pop(name))
        if target:
            return 200, {"done": True, "resource": store.put(*target, store.objects[name])}
        if self.command == "DELETE":
            del store.objects[name]
            return 204, b""
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b""
        if query.get("alt") != "media":
            return 200, store.describe(name)
        contents, marked = store.objects[name], ("x-goog-generation", generation)
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, contents, marked
        start, part = int(span[1]), contents[int(span[1]) : int(span[2] or len(contents)) + 1]
        return (
            206,
            part,
            marked,
            ("Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(contents)}"),
        )

    def upload(self, name, query, body):
        store = self.server
        if query.get("uploadType") == "multipart":
            _, described, contents = body.split(b"\n\n", 2)
            name = json.JSONDecoder().raw_decode(described.decode())[0]["name"]
            return 200, store.put(name, contents[: contents.rindex(b"\n--")])
        if query.get("uploadType") == "resumable":
            number = str(next(store.counter))
            store.uploads[number] = [name or json.loads(body)["name"], b""]
            place = f"http://127.0.0.1:{store.server_port}/upload/b/pod/o?upload_id={number}"
            return 200, b"", ("Location", place)
        if "upload_id" not in query:
            return 200, store.put(name, body)
        pending = store.uploads[query["upload_id"]]
        pending[1] += body
        if self.headers["Content-Range"].endswith("*"):
            return 308, b"", ("Range", f"bytes=0-{len(pending[1]) - 1}")
        return 200, store.put(*pending)

    def listing(self, prefix, delimiter):
        names = sorted(name for name in self.server.objects if name.startswith(prefix))
        deeper = {name for name in names if delimiter and delimiter in name[len(prefix) :]}
        folders = {name[: name.index("/", len(prefix)) + 1] for name in deeper}
        items = [self.server.describe(name) for name in names if name not in deeper]
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def log_message(self, *_):
        pass
