"""Calls through a router with Tarantool's Python connector: python_client.py HOST PORT PASSWORD."""

import sys
import uuid
from decimal import Decimal

import tarantool

host, port, password = sys.argv[1:]
router = tarantool.Connection(host, int(port), user="client", password=password)


def call(kind, bucket_id, name, *arguments):
    return list(router.call(f"vshard.router.{kind}", bucket_id, name, arguments, {"timeout": 30}))


VALUES = ["größe", 2**64 - 1, -(2**63), 0.25, True, {"key": [1, None]}, Decimal("1.50"), uuid.uuid4()]

for key, value in enumerate(VALUES):
    bucket_id = router.call("vshard.router.bucket_id_mpcrc32", key)[0]
    assert call("callrw", bucket_id, "app.put", key, bucket_id, [value]) == [True]
    found = call("callro", bucket_id, "app.get", key)
    assert found == [[value]], (found, value)

result, error = call("callrw", bucket_id, "app.insert", key, bucket_id)
assert result is None and "Duplicate key" in error["message"], error

names = router.call("vshard.router.map_callrw", "app.whoami", [], {"timeout": 30})[0]
assert sorted(names.values()) == [["a1"], ["b1"]], names
assert router.call("vshard.router.info")[0]["bucket"]["unreachable"] == 0

print(f"{len(VALUES)} values came back")
