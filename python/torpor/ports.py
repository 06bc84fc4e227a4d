from ._modes import M, method
from ._transport import Call, Remote
from ._wire import parse
from .records import Port


class Ports(Remote[M]):
    """URLs for the servers in a sandbox. A request to one wakes a suspended sandbox."""

    @method
    async def open(self, port: int, *, public: bool = False) -> Port:
        """The URL of a private port carries a token."""
        call = Call("POST", self._path, {"port": port, "public": public}, repeatable=True)
        return parse(Port, await self._transport.json(call))

    @method
    async def close(self, port: int) -> None:
        await self._transport.json(Call("DELETE", self._at(port)))

    @method
    async def list(self) -> list[Port]:
        return [parse(Port, port) for port in (await self._transport.get(self._path))["items"]]
