"""One HTTP/3 connection, driven by lines of JSON. It closes when its input does.

Usage: http3.py SOURCE_ADDRESS SERVER_ADDRESS SERVER_PORT AUTHORITY_FILE

Each command names a stream by a number of the caller's choice, and has some of "headers", "data" (in base64), "end"
and "cancel". Each answer has that number, and either "headers" and "body", or "error".
"""

import json
import os
import select
import socket
import sys
import time
from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from typing import Any

from aioquic.h3.connection import H3_ALPN, ErrorCode, H3Connection
from aioquic.h3.events import DataReceived, HeadersReceived
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.connection import QuicConnection
from aioquic.quic.events import ConnectionTerminated, HandshakeCompleted, QuicEvent, StreamReset


@dataclass
class Exchange:
    number: int
    headers: list[tuple[str, str]] = field(default_factory=list)
    body: bytes = b""


def tell(**answer: object) -> None:
    print(json.dumps(answer), flush=True)


class Client:
    def __init__(self, source: str, server: tuple[str, int], authority_file: str) -> None:
        configuration = QuicConfiguration(alpn_protocols=H3_ALPN, server_name=server[0], cafile=authority_file)
        self.server = server
        self.socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.socket.bind((source, 0))
        self.quic = QuicConnection(configuration=configuration)
        self.quic.connect(server, time.monotonic())
        self.http = H3Connection(self.quic)
        self.stream_ids: dict[int, int] = {}
        self.unanswered: dict[int, Exchange] = {}

    def run(self) -> None:
        unread = b""
        while True:
            self.transmit()
            timer = self.quic.get_timer()
            timeout = None if timer is None else max(0, timer - time.monotonic())
            ready, _, _ = select.select([sys.stdin.fileno(), self.socket.fileno()], [], [], timeout)
            if self.socket.fileno() in ready:
                self.quic.receive_datagram(self.socket.recv(65536), self.server, time.monotonic())
            elif timer is not None and timer <= time.monotonic():
                self.quic.handle_timer(time.monotonic())
            while event := self.quic.next_event():
                self.handle(event)
            if sys.stdin.fileno() in ready:
                if not (more := os.read(sys.stdin.fileno(), 1 << 20)):
                    break
                *lines, unread = (unread + more).split(b"\n")
                for line in lines:
                    self.obey(json.loads(line))
        self.quic.close(ErrorCode.H3_NO_ERROR)
        self.transmit()

    def transmit(self) -> None:
        for datagram, address in self.quic.datagrams_to_send(time.monotonic()):
            self.socket.sendto(datagram, address)

    def obey(self, command: dict[str, Any]) -> None:
        number, end = command["stream"], command.get("end", False)
        if "headers" in command:
            self.stream_ids[number] = self.quic.get_next_available_stream_id()
            self.unanswered[self.stream_ids[number]] = Exchange(number)
            headers = [(name.lower().encode(), value.encode()) for name, value in command["headers"]]
            self.http.send_headers(self.stream_ids[number], headers, end_stream=end and "data" not in command)
        stream_id = self.stream_ids[number]
        if "data" in command:
            self.http.send_data(stream_id, b64decode(command["data"]), end_stream=end)
        if "cancel" in command:
            # Both directions, as RFC 9114 has it and browsers do.
            self.quic.reset_stream(stream_id, ErrorCode.H3_REQUEST_CANCELLED)
            self.quic.stop_stream(stream_id, ErrorCode.H3_REQUEST_CANCELLED)

    def handle(self, event: QuicEvent) -> None:
        if isinstance(event, HandshakeCompleted):
            tell(protocol=event.alpn_protocol)
        elif isinstance(event, ConnectionTerminated):
            sys.exit(f"the connection ended: {event}")
        elif isinstance(event, StreamReset) and event.stream_id in self.unanswered:
            tell(stream=self.unanswered.pop(event.stream_id).number, error=f"reset with code {event.error_code:#x}")
        for part in self.http.handle_event(event):
            if isinstance(part, HeadersReceived | DataReceived) and part.stream_id in self.unanswered:
                self.collect(part)

    def collect(self, part: HeadersReceived | DataReceived) -> None:
        exchange = self.unanswered[part.stream_id]
        if isinstance(part, HeadersReceived):
            exchange.headers += [(name.decode(), value.decode()) for name, value in part.headers]
        else:
            exchange.body += part.data
        if part.stream_ended:
            del self.unanswered[part.stream_id]
            tell(stream=exchange.number, headers=exchange.headers, body=b64encode(exchange.body).decode())


if __name__ == "__main__":
    source, address, port, authority_file = sys.argv[1:]
    Client(source, (address, int(port)), authority_file).run()
