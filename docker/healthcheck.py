"""Exits with 0 once the service in this container is ready. It needs no key and ignores proxies."""

import http.client
import os
import sys

port = os.environ.get("QUANTMILL_PORT", "").strip()
# A Kubernetes Service named `quantmill` sets it to tcp://ADDRESS:PORT, which the service ignores too.
connection = http.client.HTTPConnection("127.0.0.1", int(port) if port and "://" not in port else 8000, timeout=4)
connection.request("GET", "/readyz")
sys.exit(connection.getresponse().status != 200)
