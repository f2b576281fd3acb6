"""The worker: a supervisor that talks to Redis, a fork server, and one warm process per slot.

One task passes through `slot` (claimed), `process` and `watch` (handed over and followed),
`runner` and `attempt` (inside the slot's process), then `calls` or `commands`.
"""
