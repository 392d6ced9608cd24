"""irconv's own translations of ATen operators, used where onnxscript's are inexact or missing.

`registry` describes the forms of an entry, and `lowering` applies them. Each module that
is imported here holds one family of operators.
"""

from irconv.frontends.pytorch.aten import (  # noqa: F401 (importing them fills the registry)
    activations,
    aliases,
    arithmetic,
    attention,
    convolutions,
    creation,
    expansions,
    grouped,
    indexing,
    linear_algebra,
    losses,
    norms,
    pools,
    quantisers,
    recurrent,
    reductions,
    resizing,
    scans,
    scatters,
    shapes,
    sizes,
    sorting,
    special,
    spectra,
    training_ops,
)
