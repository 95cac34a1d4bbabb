"""Finds the user who owns the client end of a loopback connection, through Linux's sock_diag(7)."""

import errno
import os
import socket
import struct
from typing import Any

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _NLMSG_ERROR = 4, 20, 1, 2
_ALL_STATES, _NO_COOKIE, _TCP_LISTEN = 2**32 - 1, 2**64 - 1, 10
# struct nlmsghdr, struct inet_diag_req_v2 with its socket id, and the state, uid and inode of struct inet_diag_msg.
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBxxI2s2s16s16sIQ")
_RESPONSE = struct.Struct("=xB62xII")


class SocketOwnerLookup:
    """One lookup in the kernel's hash table for each connection, whereas /proc/net/tcp lists every socket."""

    def __init__(self) -> None:
        self._netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)

    def get_uid(self, client: tuple[Any, ...], server: tuple[Any, ...]) -> int | None:
        """Returns None if no process holds the client's socket. Not thread-safe."""
        family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
        ports = [address[1].to_bytes(2, "big") for address in (client, server)]
        hosts = [socket.inet_pton(family, address[0]) for address in (client, server)]
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ALL_STATES, *ports, *hosts, 0, _NO_COOKIE)
        header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
        self._netlink.send(header + request)
        response = self._netlink.recv(4096)
        if _HEADER.unpack_from(response)[1] == _NLMSG_ERROR:
            error_number = -struct.unpack_from("=i", response, _HEADER.size)[0]
            if error_number == errno.ENOENT:
                return None
            raise OSError(error_number, os.strerror(error_number))
        state, uid, inode = _RESPONSE.unpack_from(response, _HEADER.size)
        # A closed socket has inode 0 and may report uid 0. Without a connected socket, the kernel returns a listener.
        return int(uid) if inode and state != _TCP_LISTEN else None
