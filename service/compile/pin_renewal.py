"""Compiles each pinned module that is not cached for this node's compiler, as after an upgrade or after damage."""

import logging
from typing import NoReturn

from emitters.options import Options
from hlokiln.errors import Error, ServiceUnavailable
from service.cache.pins import Pin
from service.common.concurrency import repeat
from service.compile import work
from service.compile.job import CompileRequest
from service.compile.node import Node

_log = logging.getLogger(__name__)

_PERIOD_SECONDS = 60


async def keep_renewing(node: Node) -> NoReturn:
    await repeat(lambda: _renew_all(node), _PERIOD_SECONDS)


async def _renew_all(node: Node) -> None:
    await node.pins.drop_damaged()
    pins = await node.pins.all()
    present = await node.store.present([pin.keys.get(work.COMPILER, "") for pin in pins.values()])
    for pin_id, pin in pins.items():
        if pin.keys.get(work.COMPILER) not in present:
            try:
                await _renew(node, pin_id, pin)
            except ServiceUnavailable:
                raise
            except Error as error:
                _log.warning("could not compile %r, pinned as %r: %s", pin.name, pin.label, error)


async def _renew(node: Node, pin_id: str, pin: Pin) -> None:
    module = await node.pins.module(pin_id)
    if module is None:
        _log.warning("the module of %r, pinned as %r, is lost; pin it again", pin.name, pin.label)
        return
    # A module that was pinned by its key is in canonical form, which has no name, so the pin supplies the name.
    request = CompileRequest(module, pin.target, Options.parse(pin.options), pin.name)
    entry, _ = await node.compile(await node.digest(request), request, "warming")
    await node.pins.extend(pin_id, module, entry)
