"""A small MCP server with no SDK, which records what it is sent and misbehaves on request.

As a program it speaks stdio: `plain_server.py LOG REVISION`. `HttpServer` runs it in a thread.
"""

import contextlib
import gzip
import json
import os
import select
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OLD, NEW = "2025-11-25", "2026-07-28"
TOOLS = ["echo", "hang", "doom", "busy", "die", "env", "fail", "refuse", "mixed", "grow", "flood"]
TOOLS += ["shrink"]


class Plain:
    def __init__(self, log, revision):
        self.log, self.revision = log, revision
        self.tools = json.loads(os.environ.get("TOOLS", "null")) or TOOLS.copy()
        self.doomed = self.mute = False
        self.canned = json.loads(os.environ.get("CANNED", "{}"))
        """For a method, the whole of its answer less the id."""

    def record(self, message):
        with open(self.log, "a") as log:
            log.write(json.dumps({**message, "pid": os.getpid()}) + "\n")

    def handle(self, message, send):
        self.record(message)
        method, params = message.get("method"), message.get("params", {})
        if method is None:  # The client's reply to a question, which the call then returns.
            reply = message.get("result", message.get("error"))
            return send({"id": int(message["id"][1:]), "result": text(json.dumps(reply))})
        self.mute |= self.doomed and method == "notifications/cancelled"
        if "id" not in message or self.mute:
            return None
        if (question := params.get("arguments", {}).get("ask")) is not None:
            return self.ask(message, question, send)
        if method == "server/discover" and os.environ.get("DIES_OF_PROBE"):
            os._exit(1)
        if (raw := params.get("arguments", {}).get("answer", self.canned.get(method))) is not None:
            is_line = isinstance(raw, str)
            return send(
                raw.replace("ID", str(message["id"])) if is_line else {"id": message["id"], **raw}
            )
        try:
            answer = {"result": self.result(method, params, send)}
        except LookupError as error:
            answer = {"error": {"code": -32601, "message": str(error)}}
        if answer.get("result", {}) is None:
            return None
        if "result" in answer and self.revision == NEW:
            answer["result"] |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
        send({"id": message["id"], **answer})
        return None

    def ask(self, message, question, send):
        request, params = {"method": "elicitation/create", "params": question}, message["params"]
        if self.revision == OLD:
            return send({"id": f"q{message['id']}", **request})
        if params.get("requestState") == "asked" and not params["arguments"].get("forever"):
            result = text(json.dumps(params["inputResponses"]["q"])) | {"resultType": "complete"}
        else:
            asks = {"inputRequests": {"q": request}, "requestState": "asked"}
            result = {"resultType": "input_required", **asks}
        return send({"id": message["id"], "result": result})

    def result(self, method, params, send):
        abilities = {"capabilities": {"tools": {"listChanged": True}}}
        if (method, self.revision) == ("server/discover", NEW):
            return {"supportedVersions": [NEW], **abilities}
        if (method, self.revision) == ("initialize", OLD):
            info = {"name": "plain", "version": "1"}
            return {"protocolVersion": OLD, "serverInfo": info, **abilities}
        if (method, self.revision) == ("ping", OLD):
            return {}
        if method == "tools/list":
            start = int(params.get("cursor", 0))
            page = [{"name": n, "inputSchema": {"type": "object"}} for n in self.tools[start:][:8]]
            more = {"nextCursor": str(start + 8)} if self.tools[start + 8 :] else {}
            return {"tools": page, **more}
        if method == "tools/call":
            return self.call(params["name"], params.get("arguments", {}), params["_meta"], send)
        raise LookupError("Method not found")

    def call(self, name, arguments, meta, send):
        if name in ("hang", "doom", "busy"):
            news = {"progress": 1, "total": 2, "message": "entered"}
            token = {"progressToken": meta["progressToken"]}
            send({"method": "notifications/progress", "params": news | token})
        self.doomed |= name == "doom"
        match name:
            case "hang" | "doom":
                return None
            case "busy":
                while not os.path.exists(arguments["until"]):
                    time.sleep(0.01)
            case "die":
                child = subprocess.Popen(["sleep", "600"], start_new_session=True)
                self.record({"child": child.pid})
                os._exit(7)
            case "env":
                return text(json.dumps(dict(os.environ)))
            case "fail":
                return text("It broke.") | {"isError": True}
            case "refuse":
                raise LookupError("No such thing.")
            case "mixed":
                image = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
                return {"content": [image], "structuredContent": {"n": 1}}
            case "grow":
                self.tools.append("sprout")
                send({"method": "notifications/tools/list_changed"})
            case "shrink":
                self.tools.remove("echo")
                send({"method": "notifications/tools/list_changed"})
            case "flood":
                while True:
                    sys.stdout.write("x" * 65536)
        return text(arguments.get("text", name))


def text(words):
    return {"content": [{"type": "text", "text": words}]}


def encoded(message):
    return message if isinstance(message, str) else json.dumps({"jsonrpc": "2.0", **message})


class HttpServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, log, revision, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.senders, self.redirect = {}, None
        self.for_old_session = 404, "text/plain", ""
        self.plain, self.session, self.authorizations = Plain(log, revision), "first", set()
        self.status, self.stalls_on_cancel, self.over = None, False, threading.Event()
        self.json_reply, self.gzips, self.noted = None, False, threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.over.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def start(self, status, kind="text/event-stream", *, gzipped=False):
        self.send_response(status)
        self.send_header("content-type", kind)
        if gzipped:
            self.send_header("content-encoding", "gzip")
        if self.server.plain.revision == OLD:
            self.send_header("mcp-session-id", self.server.session)
        self.end_headers()

    def do_GET(self):
        self.start(405)

    def do_DELETE(self):
        self.start(200)

    def do_POST(self):
        server, answered = self.server, []
        server.authorizations.add(self.headers.get("authorization"))
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.headers.get("mcp-session-id", server.session) != server.session:
            status, kind, body = server.for_old_session
            self.start(status, kind)
            return self.wfile.write(body.replace("ID", str(message.get("id"))).encode())
        if message.get("id") == "ping":
            return self.start(429)
        if "method" not in message:
            server.plain.handle(message, server.senders.pop(message["id"]))
            return self.start(202)
        if server.json_reply:
            status, reply = server.json_reply
            self.start(status, "application/json", gzipped=server.gzips)
            body = encoded({"id": message.get("id"), **reply}).encode()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(gzip.compress(body) if server.gzips else body)
            return None
        if server.status:
            return self.start(server.status)
        if "id" not in message:
            server.plain.handle(message, None)
            if server.stalls_on_cancel and message["method"] == "notifications/cancelled":
                server.over.wait()
            return self.start(202)

        def send(reply):
            if isinstance(reply, dict) and reply.get("method") == "elicitation/create":
                server.senders[reply["id"]] = send
            answered.append("id" in reply and "method" not in reply)
            self.wfile.write(f"data: {encoded(reply)}\n\n".encode())

        with contextlib.suppress(ConnectionError):
            self.start(200)
            if message.get("params", {}).get("name") == "die":
                if message["params"]["arguments"].get("after_a_ping"):
                    send({"id": "ping", "method": "ping"})
                    server.noted.wait(60)
                return server.plain.record(message)
            server.plain.handle(message, send)
        while not any(answered) and not server.over.is_set():
            if select.select([self.connection], [], [], 0.1)[0]:
                return server.plain.record({"method": "disconnected", "id": message["id"]})
        return None


class SseHandler(Handler):
    """The older transport: one stream of events, which names the address for messages."""

    def do_GET(self):
        self.start(200)
        self.server.stream, self.server.hang_up = self.wfile, threading.Event()
        self.wfile.write(b"event: endpoint\ndata: /messages?session_id=1\n\n")
        while not (self.server.over.is_set() or self.server.hang_up.is_set()):
            if select.select([self.connection], [], [], 0.02)[0]:
                return

    def do_POST(self):
        server = self.server
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if server.redirect and not self.path.endswith("moved"):
            self.send_response(server.redirect)
            self.send_header("location", "/messages/moved")
            return self.end_headers()
        if not self.path.startswith("/messages") or server.status:
            return self.start(server.status or 405)
        server.plain.handle(
            message, lambda m: server.stream.write(f"data: {encoded(m)}\n\n".encode())
        )
        return self.start(202)


if __name__ == "__main__":
    while (gate := os.environ.get("STARTS_AFTER")) and not os.path.exists(gate):
        time.sleep(0.01)
    plain = Plain(*sys.argv[1:3])
    print("A banner, which is not JSON.", flush=True)
    for line in sys.stdin:
        plain.handle(json.loads(line), lambda reply: print(encoded(reply), end="\r\n", flush=True))
    plain.record({"method": "end of input"})
    if os.environ.get("LINGER"):
        time.sleep(600)
