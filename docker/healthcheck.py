"""The image's health check: exits with 0 if the rank on SPACES_PORT serves. It needs no token."""

import os
import socket
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

HOST, PORT, SECONDS = "127.0.0.1", int(os.environ["SPACES_PORT"]), 3

try:
    if os.environ.get("SPACES_TLS_CERT"):
        # The certificate names the host as others know it, so only the port can be checked here.
        socket.create_connection((HOST, PORT), SECONDS).close()
        sys.exit()
    with grpc.insecure_channel(f"{HOST}:{PORT}", [("grpc.enable_http_proxy", 0)]) as channel:
        request = health_pb2.HealthCheckRequest()
        reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=SECONDS)
except (OSError, grpc.RpcError):
    sys.exit(f"Nothing answers on port {PORT}.")
sys.exit(reply.status != reply.SERVING)
