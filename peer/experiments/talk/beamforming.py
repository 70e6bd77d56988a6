"""An LCMV beamformer learned by the antennas of an array, each hearing only those near it.

Each antenna holds the weights of its window and lowers that window's output power. The subspace
makes the windows agree and keeps the array's response in the constrained directions. The sum of
the windows' costs tapers the covariance, so the problem approximates the exact LCMV one. The
SINR peaks on the way to that problem's optimum, and then falls to the optimum's own.
"""

from __future__ import annotations

import numpy as np

from peer.experiments.bench import Bench
from peer.experiments.findings import Chart, Claim, Findings, Series, level
from peer.experiments.talk import streams
from peer.seeds import generator

_SIGNAL, _INTERFERERS, _INTERFERER_POWER, _NOISE_POWER = 30.0, (-60.0, 60.0), 10.0, 0.49
_RESPONSES = {30.0: 1.0, 58.5: 0.01, 61.5: 0.01}  # by angle; nothing is known of the one at -60
_STEP, _SNAPSHOTS, _BATCH = 0.005, 10_000, 2


class _Array:
    """Half a wavelength apart. Real vectors hold all imaginary parts, then all real parts."""

    def __init__(self, antennas: int, reach: int) -> None:
        from scipy.linalg import null_space

        self.antennas, self.reach = antennas, reach
        places = np.arange(antennas)[:, None] + np.arange(-reach, reach + 1)
        # Shape (agent, place in its window, antenna); places beyond the array's ends are empty.
        self.windows = (places[:, :, None] == np.arange(antennas)).astype(float)
        self.constraints = self.steering(list(_RESPONSES))
        interferers = self.steering(_INTERFERERS)
        self.unwanted = _INTERFERER_POWER * interferers @ interferers.conj().T
        self.unwanted += _NOISE_POWER * np.eye(antennas)
        self.fixed = self.lcmv(np.eye(antennas))
        free = self.windows @ null_space(self.constraints.conj().T)
        self.basis = np.block([[free.imag, free.real], [free.real, -free.imag]])

    def steering(self, degrees: object) -> np.ndarray:
        sines = np.sin(np.radians(np.array(degrees, dtype=float)))
        return np.asarray(np.exp(-1j * np.pi * np.outer(np.arange(self.antennas), sines)))

    def lcmv(self, covariance: np.ndarray) -> np.ndarray:
        towards = np.linalg.solve(covariance, self.constraints)
        responses = np.array(list(_RESPONSES.values()))
        return np.asarray(towards @ np.linalg.solve(self.constraints.conj().T @ towards, responses))

    def tapered(self) -> np.ndarray:
        """The covariance in the summed costs: each pair counts by the windows that hold both."""
        signal, held = self.steering([_SIGNAL]), self.windows.sum(axis=1)
        taper = held.T @ held / np.sqrt(np.outer(held.sum(axis=0), held.sum(axis=0)))
        return np.asarray((self.unwanted + signal @ signal.conj().T) * taper)

    def sinr(self, weights: np.ndarray) -> np.ndarray:
        wanted = np.abs(weights.conj() @ self.steering([_SIGNAL]))[..., 0] ** 2
        return np.asarray(wanted / ((weights.conj() @ self.unwanted) * weights).sum(axis=-1).real)

    def rows(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Least squares for the change from `fixed`: two real rows for each snapshot."""
        powers = [1.0, *[_INTERFERER_POWER] * len(_INTERFERERS), *[_NOISE_POWER] * self.antennas]
        sources = random.normal(size=(_SNAPSHOTS, len(powers), 2)) @ [1, 1j] * np.sqrt(powers)
        paths = np.hstack([self.steering([_SIGNAL, *_INTERFERERS]), np.eye(self.antennas)])
        shared = sources @ paths.T / np.sqrt(2 * self.windows.sum(axis=(0, 1)))
        seen = np.einsum("kwm,nm->nkw", self.windows, shared)
        output = (seen * (self.windows @ self.fixed).conj()).sum(axis=2)
        both = np.concatenate([seen, -1j * seen])
        x = np.concatenate([both.imag, both.real], axis=2)
        return x, -np.concatenate([output.real, output.imag])

    def weights(self, paths: np.ndarray) -> np.ndarray:
        """Each antenna applies the weight that it holds for itself."""
        own = paths[..., self.reach :: 2 * self.reach + 1]
        return np.asarray(self.fixed + own[..., 1] + 1j * own[..., 0])


def reproduce(bench: Bench) -> Findings:
    antennas, reach, rounds = bench.pick((6, 2, 300), (14, 4, 1500), (14, 4, 4000))
    array, random = _Array(antennas, reach), generator(bench.seed, "beamforming")
    (x, y), names = array.rows(random), streams.agent_names(antennas)
    subspace = {
        name: {f"x{m:02}": row for m, row in enumerate(rows)}
        for name, rows in zip(names, array.basis.tolist(), strict=True)
    }
    members = {name: {"neighbours": names[k + 1 : k + 1 + reach]} for k, name in enumerate(names)}
    bench.say(f"{antennas} antennas, {rounds} rounds")
    options = {"subspace": subspace, "members": members, "step": _STEP, "batch": _BATCH}
    plan = bench.plan(
        streams.tables_of(x, y),
        algorithm="subspace",
        rounds=rounds,
        **options,
        **streams.PLAIN,
    )
    learned = array.weights(streams.paths_of(bench, plan))
    curves = {
        "decentralised": array.sinr(learned),
        "centralised": array.sinr(array.weights(_projected(array.basis, x, y, rounds, random))),
    }
    ours, central = (streams.decibels(each[len(each) // 2 :].mean()) for each in curves.values())
    exact, tapered, blind = (
        streams.decibels(float(array.sinr(each)))
        for each in (array.lcmv(array.unwanted), array.lcmv(array.tapered()), array.fixed)
    )
    claims = [
        streams.within_a_decibel(
            "The output SINR is within 1 dB of the centralised solution of the same problem",
            "Projected stochastic gradient",
            ours,
            central,
        ),
        streams.within_a_decibel(
            "It settles within 1 dB of that problem's optimum",
            "The closed form for the tapered covariance",
            ours,
            tapered,
        ),
        streams.within_a_decibel(
            "It is within 1 dB of the exact LCMV beamformer too, which knows the whole covariance",
            "The closed form, which the talk does not claim to reach",
            ours,
            exact,
        ),
        Claim(
            "Learning gains over meeting the constraints alone",
            f"The closed form for white noise: {blind:.2f} dB",
            f"{ours:.2f} dB",
            ours > blind,
        ),
    ]
    series = [streams.smoothed(label, each) for label, each in curves.items()]
    series += [level("exact LCMV", exact, [0, rounds]), level("tapered LCMV", tapered, [0, rounds])]
    series += [level("constraints alone", blind, [0, rounds])]
    angles = np.linspace(-90, 90, 361)
    beams = {"decentralised": learned[-1], "constraints alone": array.fixed}
    gains = [
        Series(label, angles, 20 * np.log10(np.abs(each.conj() @ array.steering(angles)) + 1e-3))
        for label, each in beams.items()
    ]
    charts = [
        Chart("beamforming", "Output SINR", "round", "SINR (dB)", series),
        Chart("beamforming-pattern", "The learned beam", "angle (degrees)", "gain (dB)", gains),
    ]
    method = (
        f"{antennas} antennas that each hear {reach} on either side; a signal at 30 degrees, "
        f"interferers 10 dB stronger at -60 and 60, noise power {_NOISE_POWER}; step {_STEP}, "
        f"{_BATCH} real rows a round for {rounds} rounds, of which the second half is averaged."
    )
    return Findings(claims, charts, method)


def _projected(
    basis: np.ndarray, x: np.ndarray, y: np.ndarray, rounds: int, random: np.random.Generator
) -> np.ndarray:
    inside = np.linalg.qr(basis.reshape(-1, basis.shape[2]))[0]
    weights, agents, paths = np.zeros(x.shape[1:]), np.arange(x.shape[1]), []
    for drawn in random.integers(len(x), size=(rounds, _BATCH, len(agents))):
        rows, targets = x[drawn, agents], y[drawn, agents]
        slope = (rows * ((rows * weights).sum(axis=2) - targets)[..., None]).mean(axis=0)
        weights = (inside @ (inside.T @ (weights - _STEP * slope).ravel())).reshape(weights.shape)
        paths.append(weights)
    return streams.thinned(paths)
