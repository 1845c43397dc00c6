# The public API. `as` marks a name as exported, for type checkers and editors.
from .engine.api.check import check as check
from .engine.api.custom_ops import block_format as block_format
from .engine.api.custom_ops import op as op
from .engine.api.declaration import Limit as Limit
from .engine.api.declaration import Override as Override
from .engine.api.kernel import kernel as kernel
from .engine.api.launch import Buffer as Buffer
from .engine.api.launch import Launch as Launch
from .engine.api.launch import Scratch as Scratch
from .engine.api.launch import Unsupported as Unsupported
from .engine.api.launch import device as device
from .engine.api.launch import variant as variant
from .engine.api.program import program as program
from .engine.case import Case as Case
from .engine.ops.tensor import Tensor as Tensor
from .reference.ops.custom import Answer as Answer
