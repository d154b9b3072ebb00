"""The HTTP API, the cache, the workers and the command line. docs/service.md follows a request through them.

The folders import only downward, in this order: cli, api, dashboard, web, compile, observe, cache, common.
"""
