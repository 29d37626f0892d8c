import pytest


@pytest.fixture(scope="module")
def local_ray():
    """A Ray on loopback. `connect`, and so `train`, uses it and leaves it running."""
    from reinforge.cluster.session import connect
    from reinforge.config.settings import ClusterSettings

    with connect(ClusterSettings()):
        yield
