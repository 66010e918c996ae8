"""Runs `train` twice against a Cloud Storage emulator, stopping it once.

It is for a new network namespace, whose loopback it switches on.
"""

import fcntl
import os
import socket
import struct
import sys
import urllib.request
from unittest import mock

import fsspec
from gcp_storage_emulator.server import create_server

from bison_jax import train
from bison_jax.training.running.trainer import Trainer

SET_FLAGS, UP, ADDRESS = 0x8914, 1, "http://127.0.0.1:9023"
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH14x", b"lo", UP))
os.environ.update(STORAGE_EMULATOR_HOST=ADDRESS, EPATH_USE_TF="0", no_proxy="127.0.0.1")
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
fsspec.config.conf["gs"] = fsspec.config.conf["gcs"] = {"token": "anon"}

server = create_server("127.0.0.1", 9023, in_memory=True, default_bucket="bucket")
server.start()
try:
    for marker in ("run/", "run/model/"):
        parts = [("application/json", f'{{"name": "{marker}"}}'), ("text/plain", "")]
        body = "".join(f"--x\r\nContent-Type: {kind}\r\n\r\n{text}\r\n" for kind, text in parts)
        url = f"{ADDRESS}/upload/storage/v1/b/bucket/o?uploadType=multipart"
        headers = {"Content-Type": "multipart/related; boundary=x"}
        urllib.request.urlopen(urllib.request.Request(url, f"{body}--x--".encode(), headers))
    advance = Trainer.advance

    def until_step_7(trainer):
        if trainer.step == 7:
            raise KeyboardInterrupt
        return advance(trainer)

    with mock.patch.object(Trainer, "advance", until_step_7):
        assert train.main(sys.argv[1:]) == 130
    sys.exit(train.main(sys.argv[1:]))
finally:
    server.stop()
