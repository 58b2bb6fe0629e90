"""A stand-in for the API server, for what a real one can't be made to do on cue.

It stores any kind of object, under the plural name that the kind has in a URL, such as "pods" or
"workloads". An object that states an `apiVersion` is served only in that API group, so two groups
can each have their own "podgroups". Of the selectors, only the field `metadata.name` is honoured.
"""

import http.client
import http.server
import json
import select
import threading
import time
from collections import defaultdict
from contextlib import closing
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

STRATEGIC_MERGE_PATCH = "application/strategic-merge-patch+json"


def merged(old, patch, *, is_strategic=False):
    """Applies a merge patch. A strategic one also merges lists of conditions by their type."""
    if not isinstance(patch, dict):
        return patch
    result = dict(old or {})
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        elif is_strategic and key == "conditions":
            old_by_type, new_by_type = (
                {condition["type"]: condition for condition in conditions}
                for conditions in (result.get(key, ()), value)
            )
            result[key] = list(merged(old_by_type, new_by_type).values())
        else:
            result[key] = merged(result.get(key), value, is_strategic=is_strategic)
    return result


def _group(api_version):
    return api_version.rpartition("/")[0]


class _Target(NamedTuple):
    """The objects that a request is about. None stands for any value."""

    kind: str
    name: str | None = None
    namespace: str | None = None
    api_version: str | None = None
    subresource: str | None = None

    @classmethod
    def of_path(cls, path):
        prefix, *parts = urlsplit(path).path.strip("/").split("/")
        length = 1 if prefix == "api" else 2
        api_version, parts = "/".join(parts[:length]), parts[length:]
        namespace = None
        if len(parts) > 2 and parts[0] == "namespaces":
            namespace, parts = parts[1], parts[2:]
        kind, name, subresource = (*parts, None, None)[:3]
        return cls(kind, name, namespace, api_version, subresource)

    def matches(self, item):
        meta, api_version = item["metadata"], item.get("apiVersion")
        return (
            self.name in (None, meta["name"])
            and self.namespace in (None, meta.get("namespace", self.namespace))
            and not (
                api_version and self.api_version and _group(api_version) != _group(self.api_version)
            )
        )


class ApiServer(http.server.ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, kubeconfig, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.reads, self.retry_after = [], None
        self.objects = defaultdict(dict)
        """The objects by kind and name. Use `get` for objects that share a name."""
        self.dropped_fields = set()
        """The fields that are dropped from a slice's devices, as when a feature gate is off."""
        self.protected = set()
        """The names of the pods whose eviction is refused."""
        self.unlistable = set()
        """The kinds of object for which every read is answered with 403."""
        self.absent = set()
        """What is answered with 404, as a CRD that is not installed is.

        An entry is a kind ("podgroups"), a group version ("scheduling.k8s.io/v1alpha2"), or both
        ("scheduling.k8s.io/v1alpha2/podgroups").
        """
        self.delays = {}
        """For a kind, the seconds that each request waits. `set(delays={})` ends the waits."""
        self.services = {}
        """For each `SERVICE:PORT`, the address to which its proxy passes a POST."""
        self.history, self.posts, self.patches = [], [], []
        self.changed = threading.Condition()
        self.forgotten_before, self.is_down, self.withholds_events = 0, False, False
        self.binding_status = 200
        """The answer to a Binding. With 500, the Binding is made all the same."""
        self.tokens = {}
        """For each valid token, its `user` and any `audiences`, as in a TokenReview's status."""
        self.allows = lambda _spec: False
        """Decides a SubjectAccessReview from its spec."""
        self.reviews = []
        """The spec of each TokenReview and SubjectAccessReview that was asked for."""
        self.kubeconfig = kubeconfig
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "clusters": [
                {"name": "c", "cluster": {"server": f"http://127.0.0.1:{self.server_port}"}}
            ],
        }
        kubeconfig.write_text(json.dumps(config))
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.set(is_down=True)
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignores a client that was killed."""

    def set(self, **state):
        with self.changed:
            vars(self).update(state)
            self.changed.notify_all()

    def _key(self, target):
        stored = self.objects[target.kind]
        if target.name in stored and target.matches(stored[target.name]):
            return target.name
        return next((key for key, item in stored.items() if target.matches(item)), None)

    def get(self, kind, name, namespace=None, api_version=None):
        """Returns the object, or None."""
        with self.changed:
            return self.objects[kind].get(self._key(_Target(kind, name, namespace, api_version)))

    def put(self, kind, item, event="MODIFIED"):
        with self.changed:
            item = merged(item, {"metadata": {"resourceVersion": str(len(self.history) + 1)}})
            name, namespace = item["metadata"]["name"], item["metadata"].get("namespace")
            target, stored = (
                _Target(kind, name, namespace, item.get("apiVersion")),
                self.objects[kind],
            )
            key = self._key(target) or (target if name in stored else name)
            stored[key] = item
            if event == "DELETED":
                del stored[key]
            self.history.append((kind, {"type": event, "object": item}))
            self.changed.notify_all()
            return item

    def patch(self, kind, name, patch, namespace=None):
        with self.changed:
            self.put(kind, merged(self._existing(kind, name, namespace), patch))

    def delete(self, kind, name, namespace=None):
        self.put(kind, self._existing(kind, name, namespace), "DELETED")

    def _existing(self, kind, name, namespace):
        if (item := self.get(kind, name, namespace)) is None:
            raise KeyError(name)
        return item

    def events(self, reason):
        return [body["message"] for _, body in self.posts if body.get("reason") == reason]


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _answer(self, body=None, status=200):
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()
        self.wfile.write(b"" if body is None else json.dumps(body).encode())

    def _body(self):
        return json.loads(self.rfile.read(int(self.headers["Content-Length"])))

    def _target(self):
        """Returns what the request is about, after the delay that is set for its kind."""
        api, target = self.server, _Target.of_path(self.path)
        with api.changed:
            if seconds := api.delays.get(target.kind):
                api.changed.wait_for(lambda: api.is_down or target.kind not in api.delays, seconds)
        return target

    def _is_absent(self, target):
        names = {target.kind, target.api_version, f"{target.api_version}/{target.kind}"}
        return not names.isdisjoint(self.server.absent)

    def _stored(self, target):
        return None if self._is_absent(target) else self.server.get(*target[:4])

    def _not_found(self, target):
        self._answer({"message": f"{target.name or target.kind} not found", "code": 404}, 404)

    def do_GET(self):
        api, url = self.server, urlsplit(self.path)
        query = parse_qs(url.query)
        api.reads.append((time.monotonic(), url.path.rpartition("/")[2], query))
        target = self._target()
        if api.retry_after:
            return self._answer({"message": "too many requests"}, 429)
        if api.is_down:
            return self._answer({"message": "down"}, 503)
        if target.kind in api.unlistable:
            return self._answer({"message": f"{target.kind} is forbidden"}, 403)
        if self._is_absent(target):
            return self._not_found(target)
        if target.name:
            found = self._stored(target)
            return self._answer(found) if found else self._not_found(target)
        for selector in query.get("fieldSelector", [""])[0].split(","):
            if selector.startswith("metadata.name="):
                target = target._replace(name=selector.partition("=")[2])
        if "watch" in query:
            return self._watch(target, int(query["resourceVersion"][0]))
        with api.changed:
            version = str(len(api.history))
            items = list(filter(target.matches, api.objects[target.kind].values()))
        return self._answer({"metadata": {"resourceVersion": version}, "items": items})

    def _watch(self, target, at):
        api = self.server
        self._answer()
        with api.changed:
            while not (api.is_down or target.kind in api.unlistable or self._is_absent(target)):
                if at < api.forgotten_before:
                    self.wfile.write(b'{"type": "ERROR", "object": {"code": 410}}\n')
                    return
                for kind, event in () if api.withholds_events else api.history[at:]:
                    at += 1
                    if kind == target.kind and target.matches(event["object"]):
                        self.wfile.write(json.dumps(event).encode() + b"\n")
                api.changed.wait()
                if self._client_has_left():
                    return

    def _client_has_left(self):
        """A client sends nothing during a watch, so its socket is readable only once it closes."""
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        return bool(poller.poll(0))

    def do_PATCH(self):
        api, patch, target = self.server, self._body(), self._target()
        with api.changed:
            if not (old := self._stored(target)):
                return self._not_found(target)
            for field in ("resourceVersion", "uid"):
                if patch.get("metadata", {}).get(field) not in (None, old["metadata"].get(field)):
                    return self._answer({"message": "the object has been modified"}, 409)
            api.patches.append((self.path, patch))
            ignored = "spec" if target.subresource == "status" else "status"
            change = {key: value for key, value in patch.items() if key != ignored}
            is_strategic = self.headers["Content-Type"] == STRATEGIC_MERGE_PATCH
            new = api.put(target.kind, merged(old, change, is_strategic=is_strategic))
        return self._answer(new)

    def do_PUT(self):
        body, target = self._body(), self._target()
        if target.kind == "resourceslices":
            return self._store_slice(body)
        return self._answer(self.server.put(target.kind, body))

    def do_DELETE(self):
        target = self._target()
        with self.server.changed:
            if found := self._stored(target):
                self.server.put(target.kind, found, "DELETED")
        return self._answer({}) if found else self._not_found(target)

    def _store_slice(self, body):
        for device in body["spec"]["devices"]:
            for field in self.server.dropped_fields:
                device.pop(field, None)
        if "dryRun" not in self.path:
            body["metadata"]["uid"] = body["metadata"]["name"]
            self.server.put("resourceslices", body)
        self._answer(body)

    def _review(self, body):
        api, spec = self.server, body["spec"]
        api.reviews.append(spec)
        if api.is_down:
            return self._answer({"message": "down"}, 503)
        if body["kind"] == "SubjectAccessReview":
            return self._answer(body | {"status": {"allowed": api.allows(spec)}}, 201)
        known = api.tokens.get(spec["token"], {})
        asked, issued = (set(part.get("audiences") or ["api-server"]) for part in (spec, known))
        status = {"user": {}, "error": "invalid bearer token"}
        if known and asked & issued:
            status = known | {"authenticated": True, "audiences": sorted(asked & issued)}
        return self._answer(body | {"status": status}, 201)

    def _proxy(self, service, body):
        if not (address := self.server.services.get(service)):
            return self._answer({"message": "no endpoints available for the service"}, 503)
        ours = {name: value for name, value in self.headers.items() if name.startswith("X-")}
        with closing(http.client.HTTPConnection(address)) as backend:
            backend.request("POST", self.path.partition("/proxy")[2], json.dumps(body), ours)
            response = backend.getresponse()
            return self._answer(json.load(response), response.status)

    def do_POST(self):
        api, body, target = self.server, self._body(), self._target()
        if target.subresource == "proxy":
            return self._proxy(target.name, body)
        if body.get("kind") in ("TokenReview", "SubjectAccessReview"):
            return self._review(body)
        if body.get("kind") == "ResourceSlice":
            return self._store_slice(body)
        if body.get("kind") == "Eviction" and body["metadata"]["name"] in api.protected:
            return self._answer({"message": "it would violate a disruption budget"}, 500)
        api.posts.append((self.path, body))
        if body.get("kind") == "Binding" and api.binding_status in (200, 500):
            if not self._stored(target):
                return self._not_found(target)
            bound = {"metadata": body["metadata"], "spec": {"nodeName": body["target"]["name"]}}
            api.patch("pods", target.name, bound, target.namespace)
        return self._answer({"message": "as told"}, api.binding_status)
