from tests.server.models.stores.conftest import hub, machine

__all__ = ["hub", "machine"]
