import base64
from pathlib import Path

from starlette.testclient import TestClient

from uqtool.commands.run import parse
from uqtool.predictor.stored import Stored
from uqtool.server.app import Service
from uqtool.server.worker import Worker


def service_of(folder, token=None, **given):
    options = parse("serve", {"checkpoint": folder, **given})
    return Service(Worker(*Stored.read(folder).open(options)), options, token)


def client_of(folder, token=None, **given):
    return TestClient(service_of(folder, token, **given).app(), base_url="http://localhost")


def encoded(path):
    return base64.b64encode(Path(path).read_bytes()).decode()
