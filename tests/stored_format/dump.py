"""A server's data as plain JSON, which any version of Redis or Valkey can load."""

import re
import time

AS_TEXT = {"decode_responses": True, "encoding_errors": "surrogateescape"}
"""The settings of a client for `read` and `write`. Blobs are not UTF-8."""
_READ = {
    "string": lambda redis, key: redis.get(key),
    "hash": lambda redis, key: dict(sorted(redis.hgetall(key).items())),
    "list": lambda redis, key: redis.lrange(key, 0, -1),
    "set": lambda redis, key: sorted(redis.smembers(key)),
    "zset": lambda redis, key: dict(redis.zrange(key, 0, -1, withscores=True)),
    "stream": lambda redis, key: dict(redis.xrange(key)),
}
_WRITE = {
    "string": lambda redis, key, value: redis.set(key, value),
    "hash": lambda redis, key, value: redis.hset(key, mapping=value),
    "list": lambda redis, key, value: redis.rpush(key, *value),
    "set": lambda redis, key, value: redis.sadd(key, *value),
    "zset": lambda redis, key, value: redis.zadd(key, value),
    "stream": lambda redis, key, value: [redis.xadd(key, value[id], id) for id in value],
}
_TIME = re.compile(r"(?<![\w.])(\d{10})(\d{3})?(?!\w)")
"""Seconds or milliseconds since 1970."""
_NEAR = 40 * 86400


def read(redis):
    """Nothing may write meanwhile."""
    keys = {}
    for key in sorted(redis.keys()):
        if (kind := redis.type(key)) != "none":
            keys[key] = {"type": kind, "ttl": redis.ttl(key), "value": _READ[kind](redis, key)}
    return keys


def write(redis, keys):
    for key, entry in keys.items():
        _WRITE[entry["type"]](redis, key, entry["value"])
        if entry["ttl"] >= 0:
            redis.expire(key, entry["ttl"])


def as_of_now(text, taken):
    """Move every time in a dump, so that it is one to two minutes old whatever today's date."""
    shift = (int(time.time() - taken) // 60 - 1) * 60

    def move(match):
        seconds = int(match[1])
        return f"{seconds + shift}{match[2] or ''}" if abs(seconds - taken) < _NEAR else match[0]

    return _TIME.sub(move, text)
