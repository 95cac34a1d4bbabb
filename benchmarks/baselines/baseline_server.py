"""A FastAPI application that reads a body and returns filler. `argv[1]` is a listening socket's file descriptor."""

import socket
import sys
from functools import cache

import uvicorn
from fastapi import FastAPI, Request, Response

app = FastAPI()


@cache
def get_zero_bytes(size):
    return bytes(int(size))


@app.post("/buffer")
async def buffer_body(request: Request):
    await request.body()
    return Response(get_zero_bytes(request.scope["query_string"]), media_type="application/octet-stream")


@app.post("/discard")
async def discard_body(request: Request):
    async for _ in request.stream():
        pass
    return Response(get_zero_bytes(request.scope["query_string"]), media_type="application/octet-stream")


if __name__ == "__main__":
    config = uvicorn.Config(app, http="h11", loop="asyncio", log_level="warning", timeout_keep_alive=600)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
