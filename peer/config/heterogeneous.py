"""Settings of the algorithms for sites that differ."""

from peer.config.section import Section


class HeterogeneousSettings(Section):
    pass
