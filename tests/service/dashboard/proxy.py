"""A reverse proxy that ends TLS, and sends each page and each action to the next of several nodes."""

import contextlib
import http.server
import itertools
import ssl
import subprocess
import threading


@contextlib.contextmanager
def tls_proxy(folder, *nodes):
    """Yield the proxy's URL, and a list that gains the node and the method of each page and action."""
    turns, forwarded = itertools.cycle(nodes), []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            node = nodes[0]
            if self.command == "POST" or self.headers["Sec-Fetch-Dest"] == "document":
                forwarded.append((node := next(turns), self.command))
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = node.request(self.command, self.path, body=body or None, headers=dict(self.headers), redirect=False)
            self.send_response_only(reply.status)
            for name, value in reply.headers.iteritems():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.data)

        do_POST = do_GET

    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.socket = context.wrap_socket(proxy.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"https://127.0.0.1:{proxy.server_port}", forwarded
        finally:
            proxy.shutdown()
