"""The HTTP response for a job's output file, with range support."""

from fastapi import HTTPException
from fastapi.responses import FileResponse
from starlette.types import Message, Receive, Scope, Send


class JobFileResponse(FileResponse):
    # Each chunk is read on a thread. At the default 64 KiB, the thread switches limit throughput.
    chunk_size = 1 << 20

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unless_range_error(message: Message) -> None:
            """Replaces Starlette's plain-text response to an invalid range with problem details."""
            if message.get("status", 200) >= 400:
                content_range = dict(message["headers"]).get(b"content-range", b"").decode()
                detail = "the Range header is malformed or outside the file; expected a value like `bytes=0-1023`"
                raise HTTPException(
                    message["status"], detail, {"Content-Range": content_range} if content_range else None
                )
            await send(message)

        await super().__call__(scope, receive, send_unless_range_error)
