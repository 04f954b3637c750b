"""A loopback proxy in front of the tests' S3 server, for the replies that only AWS gives."""

import http.client
import os
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qsl, urlsplit


class Exchange(BaseHTTPRequestHandler):
    """One request. A fault answers it by these methods."""

    protocol_version = "HTTP/1.1"

    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path, self.headers.get("Range")))
        with suppress(ConnectionError):
            self.server.fault(self)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request  # noqa: N815

    def forward(self):
        """The real server's status, headers and body. The signature covers our own Host."""
        upstream = http.client.HTTPConnection(self.server.upstream, timeout=60)
        upstream.request(self.command, self.path, self.body, dict(self.headers))
        reply = upstream.getresponse()
        return reply.status, dict(reply.getheaders()), reply.read()

    def reply(self, status, headers, body, pause=0, cut_at=None):
        self.send_response_only(status)
        headers.pop("Transfer-Encoding", None)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        for start in range(0, len(body[:cut_at]), 1 << 16):
            self.wfile.write(body[start : start + (1 << 16)])
            time.sleep(pause)
        # After a whole reply, the client may already be sending its next request.
        self.close_connection = len(body[:cut_at]) < len(body)

    def refuse(self, status, code, message):
        xml = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        self.reply(status, {}, f'<?xml version="1.0" encoding="UTF-8"?>\n{xml}'.encode())

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def log_message(self, *_):
        pass


def faithful(exchange):
    exchange.reply(*exchange.forward())


@contextmanager
def faulty_s3(fault=faithful):
    """Buckets opened in the block go through `fault`. Gives each (method, path, range) asked."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Exchange) as server:
        server.upstream = urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc
        server.fault, server.seen = fault, []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.server_port}"):
            try:
                yield server.seen
            finally:
                server.shutdown()


def with_folder_markers(*keys):
    """A fault that lists these folders as AWS does once its console has made them."""

    def fault(exchange):
        status, headers, body = exchange.forward()
        query = dict(parse_qsl(urlsplit(exchange.path).query))
        if "list-type" in query:
            below = [key.removeprefix(query["prefix"]) for key in keys]
            entries = [
                f"<Contents><Key>{key}</Key><Size>0</Size>"
                "<LastModified>2027-01-01T00:00:00.000Z</LastModified></Contents>"
                for key, rest in zip(keys, below, strict=True)
                if key.startswith(query["prefix"]) and not ("delimiter" in query and rest)
            ]
            end = "</ListBucketResult>"
            body = body.replace(end.encode(), "".join([*entries, end]).encode())
            headers["Content-Length"] = len(body)
        exchange.reply(status, headers, body)

    return fault
