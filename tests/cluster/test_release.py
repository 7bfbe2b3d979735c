"""Nothing that was released has left a server with replicas. tests/release/README.md describes the lists."""

from tests.release import replicas
from tests.release.released import check


def test_a_server_with_replicas_offers_what_was_released(tmp_path):
    check("replicas", replicas.survey(tmp_path))
