"""Steps that the tests of each release's upgrade share."""

from support.site import GAPLESS


def upgrade(site, *writes):
    """Stop the release's server, make these writes while none runs, and start today's."""
    site.kill()
    site.source.execute(*writes)
    site.command = GAPLESS
    site.start()


def get(site, path, key, **params):
    response = site.get(path, key, **params)
    assert response.status_code == 200, response.text
    return response.json()
