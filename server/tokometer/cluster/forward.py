"""The entry point's generation routes."""

from starlette.responses import Response

from tokometer_exporter.access import Access

from ..api.adapter import Adapter, BaseAdapter
from ..api.caller import BodyError
from ..api.generate import GenerationRoutes, Incoming
from ..api.store import Records, Store
from ..errors import RequestError
from ..serving.names import ModelNames
from ..settings import Settings
from .loan import Loan
from .relay import Relay
from .router import conversation
from .totals import Forwarded
from .upstream import Upstream


class ForwardingRoutes(GenerationRoutes):
    """Reads a request as a single server does, and has a replica answer it.

    A bad request is forwarded too, since Prometheus sees only the refusals that a replica books.
    """

    def __init__(self, settings: Settings, access: Access, upstream: Upstream, store: Store) -> None:
        super().__init__(settings, access, ModelNames(settings), upstream.totals.ledger)
        self._upstream = upstream
        self._store = store

    def records_of(self, incoming: Incoming) -> Records:
        return Loan(self._store.shelf(incoming.info.key))

    async def answer(self, incoming: Incoming, adapter: BaseAdapter) -> Response:
        # Only a replica knows which model embeds, if the request names none.
        knows_model = adapter.asked_model or isinstance(adapter, Adapter)
        if adapter.only_unloads and knows_model:  # it must reach every replica, though only one answers it
            await self._upstream.unload(self._names.resolve(adapter.model))
        if not isinstance(adapter, Adapter):  # it has no stream to end, and no conversation
            return self._forward(incoming)
        return self._forward(incoming, adapter, conversation(adapter.generation, incoming.info.key))

    def reject(self, incoming: Incoming, error: Exception) -> Response:
        if isinstance(error, BodyError):  # there is no body to forward
            return super().reject(incoming, error)
        return self._forward(incoming)

    def _forward(self, incoming: Incoming, adapter: Adapter | None = None, session: str = "") -> Response:
        try:
            self._upstream.check_available()
        except RequestError as error:
            return super().reject(incoming, error)
        info = incoming.info
        forwarded = Forwarded(
            info.id, info.model or self._names.first, info.arrival, info.key, info.trace, client=info.client
        )
        loan = incoming.records if isinstance(incoming.records, Loan) else None
        return Relay(self._upstream, incoming.http, incoming.body, forwarded, adapter, session, loan)
