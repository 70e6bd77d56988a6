"""NVFlare's Newton recipe in its simulator: `nvflare_newton.py FOLDER [SITES FEATURES ROUNDS]`.

With FOLDER alone it is the sites' script. The server sees each site's sums.
"""

import sys
from pathlib import Path

import numpy as np


def serve(folder, sites, features, rounds):
    from nvflare.app_common.np.recipes.lr.fedavg import FedAvgLrRecipe
    from nvflare.recipe import SimEnv

    recipe = FedAvgLrRecipe(
        min_clients=sites,
        num_rounds=rounds,
        damping_factor=1.0,
        num_features=features,
        train_script=__file__,
        train_args=folder,
    )
    recipe.execute(SimEnv(num_clients=sites, workspace_root=f"{folder}/workspace")).get_result()
    weights = next(Path(folder, "workspace").rglob("weights.npy"))
    np.savetxt(Path(folder, "coefficients.txt"), np.load(weights))


def take_part(folder):
    import nvflare.client as flare
    from newton import expansion
    from nvflare.app_common.np.constants import NPConstants

    flare.init()
    number = int(flare.get_site_name().rpartition("-")[2]) - 1
    while flare.is_running():
        point = flare.receive().params[NPConstants.NUMPY_KEY]
        _, gradient, hessian = expansion(folder, number, point)
        sums = {"gradient": gradient[:, None], "hessian": hessian}
        flare.send(flare.FLModel(params=sums, meta={"NUM_STEPS_CURRENT_ROUND": 1}))


if __name__ == "__main__":
    if sys.argv[2:]:
        serve(sys.argv[1], *map(int, sys.argv[2:]))
    else:
        take_part(sys.argv[1])
