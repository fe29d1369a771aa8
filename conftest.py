from importlib.util import find_spec

# The search for doctests imports every module, and these need the extra "torch".
if find_spec("torch") is None:
    collect_ignore = [
        "src/headwater/causal/_alignment/experiment.py",
        "src/headwater/causal/_alignment/patching.py",
        "src/headwater/causal/_alignment/subspaces.py",
        "tests/causal/networks.py",
    ]
