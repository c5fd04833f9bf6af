"""Copied into a box and run there: serves its home, echoes requests and WebSocket messages, and oversteps on cue."""

import base64
import hashlib
import json
import sys
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if key := self.headers["Sec-WebSocket-Key"]:
            return self.echo_messages(key)
        if self.path == "/hang":
            return self.rfile.read(1)
        if self.path.startswith("/redirect?"):
            self.send_response(302)
            self.send_header("Location", self.path.partition("?")[2])
            self.send_header("Content-Length", 0)
            return self.end_headers()
        if self.path == "/garbage":
            self.close_connection = True
            return self.wfile.write(b"not http at all\r\n\r\n")
        return self.do_POST() if self.path.startswith("/echo") else super().do_GET()

    def do_POST(self):
        size = len(self.rfile.read(int(self.headers["Content-Length"] or 0)))
        body = json.dumps({"path": self.path, "size": size, "headers": str(self.headers)}).encode()
        self.send_response(200)
        for cookie in ("own=1; Domain=hopd.test; Path=/", "hopd-login=planted", "__Host-hopd-app=planted; Secure"):
            self.send_header("Set-Cookie", cookie)
        self.send_header("Clear-Site-Data", '"cookies"')
        self.send_header("X-Accel-Redirect", "/private")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def echo_messages(self, key):
        proof = hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(proof).decode())
        self.send_header("Sec-WebSocket-Protocol", "chat")
        self.end_headers()
        while len(head := self.rfile.read(6)) == 6:
            data = bytes(byte ^ head[2 + at % 4] for at, byte in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([head[0], len(data)]) + data)


server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
print("listening", flush=True)
server.serve_forever()
